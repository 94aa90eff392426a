"""Conditional density estimation in JAX by Conditional Expectation Maximization."""

from cemjax._backend.warnings import ConvergenceWarning, StrayRowWarning, UnseenValueWarning
from cemjax.data.intervals import Interval
from cemjax.ensemble.building import EnsembleResult, fit_ensemble
from cemjax.ensemble.model import Ensemble
from cemjax.equations import bound, expert_step, gate_step, responsibilities
from cemjax.fitting.many import fit_many
from cemjax.fitting.result import FitResult, History
from cemjax.fitting.selection import CrossValidation, bootstrap, cross_validate
from cemjax.fitting.single import fit, initialize
from cemjax.fitting.status import Status
from cemjax.fitting.stream import fit_stream
from cemjax.fitting.uncertainty import standard_errors
from cemjax.model.model import Model
from cemjax.model.parameters import Joint, Parameters
from cemjax.model.support import Support
from cemjax.prediction.mixture import Mixture, log_prob, predict
from cemjax.preparation.priors import Prior
from cemjax.storage import load, save

__all__ = [
    "ConvergenceWarning",
    "CrossValidation",
    "Ensemble",
    "EnsembleResult",
    "FitResult",
    "History",
    "Interval",
    "Joint",
    "Mixture",
    "Model",
    "Parameters",
    "Prior",
    "Status",
    "StrayRowWarning",
    "Support",
    "UnseenValueWarning",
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
    "standard_errors",
]
