"""The method registry, used for dispatch, validation and help. It has no slow imports."""

from typing import NamedTuple


class Method(NamedTuple):
    """A method's entry point and input requirements; `methods.interface` has the contract."""

    summary: str
    fit_function: str  # "module:function" of a `methods.interface.FitFunction`
    halo: int  # pixels of context that a tile needs on each side
    # If False, planes keep their noise curve and channels are not decorrelated.
    needs_stabilization: bool = True
    supports_effort: bool = True  # if False, the effort option has no effect
    supports_joint: bool = False  # if True, it can denoise neighbouring frames together
    options: tuple[str, ...] = ()  # the method-specific fields of `Options` that it reads
    # For the chroma of a video whose frames are joined: (requested effort, effort that suffices).
    video_chroma_efforts: tuple[tuple[str, str], ...] = ()


METHODS = {
    "patch": Method(
        "groups of similar patches; the cleanest",
        "denoise.methods.patch:fit_denoiser",
        halo=64,
        supports_joint=True,
        video_chroma_efforts=(("normal", "fast"),),  # groups add nothing to so smooth a plane
    ),
    "priorfree": Method(
        "Raphan and Simoncelli's prior-free coring of a pyramid",
        "denoise.methods.subband:fit_priorfree_denoiser",
        halo=64,
        supports_effort=False,
        options=("pyramid",),
    ),
    "ggd": Method(
        "coring under a fitted generalised Gaussian prior",
        "denoise.methods.subband:fit_ggd_denoiser",
        halo=64,
        supports_effort=False,
        options=("pyramid",),
    ),
    "threshold": Method(
        "soft thresholds chosen by Stein's risk estimate",
        "denoise.methods.subband:fit_threshold_denoiser",
        halo=64,
        supports_effort=False,
        options=("pyramid", "oracle"),
    ),
    "sure": Method(
        "Hirakawa's block shrinkage, tuned by his risk estimate",
        "denoise.methods.sure:fit_denoiser",
        halo=16,
        needs_stabilization=False,
        options=("transform",),
    ),
    "map": Method(
        "Hirakawa's maximum a posteriori estimate",
        "denoise.methods.map:fit_denoiser",
        halo=32,
        needs_stabilization=False,
        options=("transform", "order"),
    ),
}
SERIES_METHOD_NAME = "projection"  # what reports call the method of a series; `frames` selects it
