"""Fitting weights, and recording it so that nothing is lost."""
