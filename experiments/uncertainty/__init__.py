"""Fit the model that predicts a result's error."""
