"""Coring (pointwise shrinkage) of samples in Gaussian noise, after Raphan and Simoncelli.

The paper is "Empirical Bayes least squares estimation without an explicit prior", and equation
numbers in this package are its own. A *correction* is an estimate minus the noisy sample.
"""

from denoise.coring.local_fit import CONVERGENT, PRINTED, BinRule
from denoise.coring.parametric import FitLimits
from denoise.coring.priors import PRIORS, Prior, Wing
from denoise.coring.samples import (
    choose_threshold,
    fit_generalised_gaussian,
    generalised_gaussian,
    log_derivative,
    optimum,
    prior_free,
    soft_threshold,
)

__all__ = [
    "CONVERGENT",
    "PRINTED",
    "PRIORS",
    "BinRule",
    "FitLimits",
    "Prior",
    "Wing",
    "choose_threshold",
    "fit_generalised_gaussian",
    "generalised_gaussian",
    "log_derivative",
    "optimum",
    "prior_free",
    "soft_threshold",
]
