"""The noise model, and the estimation, simulation and variance stabilisation of noise."""
