"""Conditional density estimation in JAX by Conditional Expectation Maximization."""

from cemjax.conversion import Parameters
from cemjax.model import Model

__all__ = ["Model", "Parameters"]
