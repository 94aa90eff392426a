"""The automatic predictor: an average of many CEM fits, chosen from the training rows alone."""
