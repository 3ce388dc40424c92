"""`kernels/jit.py` relies on private parts of numba. Each failure names the part that changed."""

import importlib.util
import sys
from contextlib import suppress

import numpy as np
import pytest
from numba.core import errors, event

MODULE_SOURCE = """
import numpy as np
from denoise.kernels.jit import compile_helper, compile_kernel

@compile_helper
def add_constant(value, constant):
    return value + constant

@compile_kernel
def add_three(values):
    values[0] = add_constant(add_constant(values[0], 1), 2)

@compile_kernel
def allocate_array():
    return np.zeros(3)
"""


@pytest.fixture
def import_kernels(tmp_path, monkeypatch):
    """Import a new copy of one module, so that its kernels start with only the disk cache."""
    path = tmp_path / "sample_kernels.py"
    path.write_text(MODULE_SOURCE)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))

    def import_module():
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    return import_module


def run_kernel(module):
    values = np.zeros(1)
    module.add_three(values)
    assert values[0] == 3
    return sum(module.add_three.stats.cache_hits.values())


def test_kernel_is_cached_on_disk(import_kernels):
    hit_counts = [run_kernel(import_kernels()) for _ in range(2)]
    assert hit_counts == [0, 1], "numba changed Dispatcher._cache or FunctionCache"


def test_cached_kernel_loads_without_refreshing_the_context(import_kernels, monkeypatch):
    run_kernel(import_kernels())
    module, refresh_calls = import_kernels(), []
    monkeypatch.setattr(module.add_three.targetctx, "refresh", lambda: refresh_calls.append(1))
    assert (run_kernel(module), refresh_calls) == (1, []), "numba changed Cache.load_overload"


def test_damaged_cache_is_rebuilt(import_kernels, tmp_path):
    run_kernel(import_kernels())
    for path in tmp_path.rglob("*.nb[ic]"):
        path.write_bytes(b"damaged")
    hit_counts = [run_kernel(import_kernels()) for _ in range(2)]
    assert hit_counts == [0, 1], "numba changed Cache.flush or its file names"


def test_helper_is_compiled_once_for_all_constants(import_kernels):
    module = import_kernels()
    run_kernel(module)
    assert len(module.add_constant.signatures) == 1, "numba changed Dispatcher.get_call_template"


def test_kernel_is_compiled_without_the_runtime(import_kernels):
    with suppress(errors.TypingError):  # allocation needs the runtime
        import_kernels().allocate_array()
        pytest.fail("numba changed the _nrt option")


def test_compile_event_names_its_dispatcher(import_kernels):
    module = import_kernels()
    with event.install_recorder("numba:compile") as recorder:
        run_kernel(module)
    dispatchers = [recorded.data.get("dispatcher") for _, recorded in recorder.buffer]
    assert module.add_three in dispatchers, "numba changed the numba:compile event"
