"""The algebra of K. Hirakawa, "Fourier and filterbank analyses of signal-dependent noise".

Pixels g = f + h(f)·ε have coefficients y = Φg, and the clean ones f have x = Φf. docs/hirakawa.md
has examples, and lists the departures from the printed formulas.
"""

from denoise.hirakawa.model import TransformNoise
from denoise.hirakawa.posterior import (
    CoefficientPrior,
    GaussianPrior,
    PosteriorMaximum,
    maximise_posterior,
)
from denoise.hirakawa.risk import (
    PointwiseShrinkage,
    RiskTerms,
    exact_pointwise_risk,
    exact_risk,
    modified_risk,
    pointwise_risk,
    poisson_covariance,
    soft_threshold,
)
from denoise.hirakawa.taylor import taylor_coefficients
from denoise.transforms.blocks import Transform

__all__ = [
    "CoefficientPrior",
    "GaussianPrior",
    "PointwiseShrinkage",
    "PosteriorMaximum",
    "RiskTerms",
    "Transform",
    "TransformNoise",
    "exact_pointwise_risk",
    "exact_risk",
    "maximise_posterior",
    "modified_risk",
    "pointwise_risk",
    "poisson_covariance",
    "soft_threshold",
    "taylor_coefficients",
]
