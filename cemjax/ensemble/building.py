"""`fit_ensemble`: search on held-out rows, then fit the chosen members on all rows."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from cemjax._backend.keys import Key, read_key
from cemjax._backend.progress import Tick, progress_bar
from cemjax._backend.trees import cast, stays_on_device, take
from cemjax.data.checks import Data, distinct_rows, read_on_host
from cemjax.data.folds import number_groups
from cemjax.data.packing import choose_origin
from cemjax.data.targets import with_link
from cemjax.ensemble import calibration, recipes
from cemjax.ensemble.fitter import resized
from cemjax.ensemble.links import LEAST_GAIN, candidate_links
from cemjax.ensemble.model import Ensemble
from cemjax.ensemble.preparation import Setup, prepare
from cemjax.ensemble.search import calibrate_on_folds, pilot_score, search
from cemjax.fitting.reports import report_outliers
from cemjax.model.architecture import Architecture
from cemjax.model.gates import LinearGates
from cemjax.model.support import Support
from cemjax.tables.arrays import to_floats
from cemjax.tables.encoding import learn_schema
from cemjax.tables.frames import as_table
from cemjax.tables.schema import Schema


@dataclasses.dataclass(frozen=True)
class EnsembleResult:
    """An ensemble, and what the search chose.

    Attributes:
        validation_log_likelihood: the mean over held-out rows, in the user's units, for members
            fitted without them. Those rows also steered the search, so it is no test score.
        n_components: of each member.
        weights: of each member.
    """

    model: Ensemble
    validation_log_likelihood: float
    n_components: np.ndarray
    weights: np.ndarray

    def __repr__(self) -> str:
        return (
            f"EnsembleResult({self.model}, n_components={self.n_components.min()} to "
            f"{self.n_components.max()}, "
            f"validation_log_likelihood={self.validation_log_likelihood:.5g})"
        )


def fit_ensemble(
    key: ArrayLike,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    support: Support | Literal["auto"] | None = "auto",
    effort: float = 1.0,
    progress: bool | None = None,
) -> EnsembleResult:
    """An average of CEM fits, with sizes, priors and weights chosen from these rows alone.

    Args:
        key: a JAX key or an integer seed.
        x: (N, Dx) or (N,), with NaN for gaps. A table may have text and categories too.
        y: (N, Dy) or (N,); or an `Interval` of two such.
        weights: (N,) row counts, as for `fit`.
        groups: a label for each row, such as its subject. Related rows are then held out together,
            so the ensemble is calibrated for new groups. By default, rows with equal inputs are.
        support: a `Support`, or `None` for the whole line. "auto" finds bounds and heaps on them,
            but no grid. Unless it is `None`, a map that evens out skew is chosen too.
        effort: scales the number of members tried and kept, and so the time taken.
        progress: whether to show a bar; by default, on long fits in a terminal or notebook.
    """
    data = read_on_host(x, y, weights, _schema(x, weights))
    if not isinstance(effort, numbers.Real) or not 0 < effort <= 64:
        raise ValueError(f"effort must be a number in (0, 64]; got {effort!r}.")
    Architecture(4, data.n_inputs, data.n_outputs, LinearGates).check_limits()
    distinct, group_of = distinct_rows(data), None
    if groups is not None:
        group_of = number_groups(data, groups)[0][distinct.numbers]
        group_of = np.unique(group_of, return_inverse=True)[1]
        if not group_of.any():
            raise ValueError("groups must have two or more labels, so that one can be held out.")
    with progress_bar(progress, "members") as tick, np.errstate(all="ignore"):
        data, setup = _best_setup(distinct, support, group_of, read_key(key), tick)
        fitter, preprocessing, warp, log_jacobian = setup
        report_outliers([data], choose_origin(data), preprocessing.outliers)
        n_bred = math.ceil(6 * effort)
        n_kept = math.ceil(effort * (32 if fitter.shared.n_rows < 4000 else 24))
        tried, shares, information = search(fitter, n_bred)
        parents = recipes.draw(shares, n_kept)
        corrections = calibrate_on_folds(fitter, tried, parents)
        chosen = take(tried.recipes, parents)
        final = fitter.fit(chosen, np.array([-1]), information.mean(0, keepdims=True))

    # A power of two, so that similar ensembles share compiled queries.
    size = min(fitter.largest, 1 << int(chosen.size.max() - 1).bit_length())
    members = resized(take(final.fits.member, np.s_[:, 0]), size)
    total = float(np.asarray(fitter.shared.rows.weights).sum())
    weights = np.append(np.full(n_kept, total / n_kept), 1) / (total + 1)
    leaves = (
        calibration.widened(members, corrections.width, corrections.max_log_diagonal),
        np.log(weights),
        corrections.shrinkage,
        np.diag(1 / corrections.background),
        preprocessing.whitening.completed(),
        warp,
    )
    model = Ensemble(*jax.device_put(cast(leaves, data.dtype)))
    model = dataclasses.replace(model, columns=fitter.architecture.columns).labelled(data)
    held_out = float(corrections.log_likelihood + log_jacobian)
    return EnsembleResult(model, held_out, chosen.size, weights[:-1])


def _best_setup(
    data: Data, support: Any, group_of: np.ndarray | None, key: Key, tick: Tick
) -> tuple[Data, Setup]:
    """The rows in the latent y under which a few members score best when held out."""
    latent = [with_link([data], link)[0] for link in candidate_links(data, support)]
    setups = [prepare(each, group_of, key.generator(), tick) for each in latent]
    if len(setups) == 1:
        return latent[0], setups[0]
    plain, rival = (pilot_score(setup.fitter) + setup.log_jacobian for setup in setups)
    choice = int(rival > plain + LEAST_GAIN)
    return latent[choice], setups[choice]


def _schema(x: Any, weights: Any) -> Schema | None:
    """That of a table, or of an array with gaps."""
    if as_table("x", x):
        return learn_schema([(x, weights)])
    array = to_floats("x", x)
    if stays_on_device(array) or array.ndim not in (1, 2) or not np.isnan(array).any():
        return None
    schema = learn_schema([(array, weights)])
    return schema if schema.indicators else None
