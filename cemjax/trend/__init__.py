"""Gaussian processes that follow the mean of y, so that an ensemble's experts need not."""
