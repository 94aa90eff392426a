"""Units, priors and starts, from a bounded summary of the rows. Runs in NumPy or under XLA."""
