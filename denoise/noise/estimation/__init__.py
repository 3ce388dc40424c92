"""Blind noise estimation. The entry point is in `estimator`; see docs/noise.md."""
