"""From a model and rows of x to p(y | x)."""

from jax import Array
from jax.typing import ArrayLike

from cemjax.arrays import require_paired
from cemjax.mixture import Mixture
from cemjax.model import Predictor
from cemjax.queries.block import Outputs
from cemjax.queries.reading import read_x


def predict(model: Predictor, x: ArrayLike) -> Mixture:
    """p(y | x) for each row of `x`. Nothing is computed until the result is queried.

    Args:
        model: a `Model` or an `Ensemble`.
        x: (..., Dx), or (...) if the model was fitted on a flat x.
    """
    rows = read_x(model, x)
    outputs = Outputs(tuple(range(len(model.whitening.y.scale))))
    return Mixture(model, rows, (), outputs, model.flat.y)


def log_prob(model: Predictor, x: ArrayLike, y: ArrayLike) -> Array:
    """log p(y | x) of Eq. 7.15 for each row, in the user's units."""
    require_paired(x, y)
    return predict(model, x).log_prob(y)
