"""Conditional density estimation in JAX by Conditional Expectation Maximization."""

from cemjax.batch import fit_many
from cemjax.conversion import Joint, Parameters
from cemjax.ensemble.average import Ensemble
from cemjax.ensemble.building import EnsembleResult, fit_ensemble
from cemjax.equations import bound, expert_step, gate_step, responsibilities
from cemjax.fitting import fit, initialize
from cemjax.mixture import Mixture
from cemjax.model import Model
from cemjax.prediction import log_prob, predict
from cemjax.priors import Prior
from cemjax.result import FitResult, History
from cemjax.selection import CrossValidation, bootstrap, cross_validate
from cemjax.status import ConvergenceWarning, Status, StrayRowWarning
from cemjax.storage import load, save
from cemjax.stream import fit_stream

__all__ = [
    "ConvergenceWarning",
    "CrossValidation",
    "Ensemble",
    "EnsembleResult",
    "FitResult",
    "History",
    "Joint",
    "Mixture",
    "Model",
    "Parameters",
    "Prior",
    "Status",
    "StrayRowWarning",
    "bootstrap",
    "bound",
    "cross_validate",
    "expert_step",
    "fit",
    "fit_ensemble",
    "fit_many",
    "fit_stream",
    "gate_step",
    "initialize",
    "load",
    "log_prob",
    "predict",
    "responsibilities",
    "save",
]
