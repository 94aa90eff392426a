"""Conditional density estimation in JAX by Conditional Expectation Maximization."""

from cemjax.conversion import Parameters
from cemjax.mixture import Mixture
from cemjax.model import Model
from cemjax.prediction import log_prob, predict

__all__ = ["Mixture", "Model", "Parameters", "log_prob", "predict"]
