"""Fitting of the constants and merging networks of `patch`: `make tune`."""
