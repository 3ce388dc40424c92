"""An image denoiser that fits its parameters to the noisy image alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from denoise.core.errors import DenoiseError, DenoiseWarning, UsageError
from denoise.core.escaping import escape_control_characters
from denoise.core.options import OPTION_CHOICES
from denoise.kernels.blas import set_single_thread_environment

if TYPE_CHECKING:
    from denoise.api.arrays import DenoiseResult, denoise, denoise_with_report, estimate_noise
    from denoise.api.files import denoise_file, denoise_files
    from denoise.batch.runner import BatchRun
    from denoise.core.arrays import map_dimension_names
    from denoise.noise.model import NoiseModel
    from denoise.noise.profile import load_noise
    from denoise.report.model import Report

__version__ = "0.2.0"
__all__ = [
    "OPTION_CHOICES",
    "BatchRun",
    "DenoiseError",
    "DenoiseResult",
    "DenoiseWarning",
    "NoiseModel",
    "Report",
    "UsageError",
    "denoise",
    "denoise_file",
    "denoise_files",
    "denoise_with_report",
    "escape_control_characters",
    "estimate_noise",
    "load_noise",
    "map_dimension_names",
    "set_single_thread_environment",
]

# Loaded on first use, so that `denoise --help` imports neither numpy nor numba.
_LAZY_MODULES = {
    "DenoiseResult": "api.arrays",
    "denoise": "api.arrays",
    "denoise_with_report": "api.arrays",
    "estimate_noise": "api.arrays",
    "denoise_file": "api.files",
    "denoise_files": "api.files",
    "BatchRun": "batch.runner",
    "map_dimension_names": "core.arrays",
    "NoiseModel": "noise.model",
    "load_noise": "noise.profile",
    "Report": "report.model",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'denoise' has no attribute {name!r}")
    return getattr(import_module(f"denoise.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
