PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
IMAGES ?= sample_images
DATA ?= data
RAWS ?= $(DATA)/raw
# The fastest BM3D needs Python 3.12. The variable lets pyenv find it, and does nothing elsewhere.
PEER_PYTHON ?= PYENV_VERSION=3.12 python3.12
PEERS := .venv-peers

# requirements-dev.txt pins every version; `make lock` regenerates it.
INSTALL := $(BIN)/python -m pip install --quiet --only-binary :all:

.PHONY: demo test lock raw-editors paper data bench tune fit fit-uncertainty

$(VENV)/.base-installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) --constraint requirements-dev.txt --editable .
	touch $@

$(VENV)/.installed: $(VENV)/.base-installed
	$(INSTALL) --no-deps --requirement requirements-dev.txt
	touch $@

demo: $(VENV)/.base-installed
	$(BIN)/denoise sample_images/astronaut_noisy.png --force --reference sample_images/astronaut.png

test: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

lock: $(VENV)/.installed
	$(BIN)/uv pip compile --quiet --upgrade --universal --only-binary :all: --python-version 3.14 --extra dev \
	    --no-annotate --custom-compile-command 'make lock' --output-file requirements-dev.txt pyproject.toml

paper: $(VENV)/.installed
	$(BIN)/python -m experiments.paper --images '$(IMAGES)'

data: $(VENV)/.installed
	$(BIN)/python -m experiments.fetch '$(DATA)'

$(PEERS)/.installed: experiments/bench/peers.txt
	$(PEER_PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

# CPU=avx2 compiles our kernels for AVX2 alone.
AVX2 := NUMBA_CPU_NAME=znver3 NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt,+sse4.2,+f16c
bench: $(VENV)/.installed $(PEERS)/.installed
	$(if $(filter avx2,$(CPU)),$(AVX2)) $(BIN)/python -m experiments.bench --data '$(DATA)' $(PARTS)

tune: $(VENV)/.installed
	$(BIN)/python -m experiments.tune --data '$(DATA)' $(RECIPES)

# This needs Debian, for its free photographs, and installs PyTorch. It uses a GPU if there is one.
fit: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet 'torch>=2.9'
	$(BIN)/python -m experiments.fit --data '$(DATA)'

# Run this after any change to a method or to noise estimation. It needs Debian too.
fit-uncertainty: $(VENV)/.installed
	$(BIN)/python -m experiments.uncertainty --data '$(DATA)'

# This needs Debian's darktable, rawtherapee and libimage-exiftool-perl, and a directory of raw files.
raw-editors: $(VENV)/.installed
	$(BIN)/python -m experiments.raw_editors '$(RAWS)'
