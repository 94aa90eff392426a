"""`fit_ensemble`: search on held-out rows, then fit the chosen members on all rows."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import numpy as np
from jax.typing import ArrayLike

from cemjax._backend.keys import Key, read_key
from cemjax._backend.placement import placed, put_home
from cemjax._backend.progress import Tick, progress_bar
from cemjax._backend.threads import one_blas_thread
from cemjax._backend.trees import cast, is_traced, take
from cemjax.data.checks import Data, read_on_host
from cemjax.data.distinct import distinct_rows
from cemjax.data.folds import number_groups
from cemjax.data.packing import choose_origin
from cemjax.ensemble import calibration, recipes
from cemjax.ensemble.fitter import MANY_ROWS, resized
from cemjax.ensemble.latent import Contender, choose_latent
from cemjax.ensemble.model import Ensemble
from cemjax.ensemble.preparation import Setup, prepare
from cemjax.ensemble.views import Reads
from cemjax.fitting.loop import EMPTY
from cemjax.fitting.reports import report_outliers
from cemjax.model.architecture import Architecture
from cemjax.model.gates import LinearGates
from cemjax.model.support import Support
from cemjax.tables.arrays import to_floats
from cemjax.tables.columns import InputColumns
from cemjax.tables.encoding import learn_schema
from cemjax.tables.frames import as_table
from cemjax.tables.schema import Schema

N_MEMBERS = 16

LEAST_GUIDED = 0.1
"""A trend whose members get less weight is dropped, which leaves room for larger members."""

MOST_CRAMPED = 0.3
"""If more weight goes to the largest members that do not read the trend, larger ones are tried."""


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


@placed
def fit_ensemble(
    key: ArrayLike,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    support: Support | Literal["auto"] | None = "auto",
    trend: bool = True,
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
        trend: whether members may read a Gaussian-process trend, for which the model stores the
            training rows. Without it the model holds none, and is less accurate.
        effort: scales the number of members.
        progress: whether to show a bar; by default, on long fits in a terminal or notebook.
    """
    data = read_on_host(x, y, weights, _schema(x, weights))
    if not isinstance(effort, numbers.Real) or not 0 < effort <= 64:
        raise ValueError(f"effort must be a number in (0, 64]; got {effort!r}.")
    if not isinstance(trend, bool | np.bool_):
        raise ValueError(f"trend must be True or False; got {trend!r}.")
    Architecture(4, data.n_inputs, data.n_outputs, LinearGates).check_limits()
    distinct, group_of = distinct_rows(data), None
    if groups is not None:
        group_of = number_groups(data, groups)[0][distinct.numbers]
        group_of = np.unique(group_of, return_inverse=True)[1]
        if not group_of.any():
            raise ValueError("groups must have two or more labels, so that one can be held out.")
    with (
        progress_bar(progress, "members") as tick,
        one_blas_thread(with_scipy=True),
        np.errstate(all="ignore"),
    ):
        data, setup, trials = _search(distinct, support, group_of, trend, read_key(key), tick)
        report_outliers([data], choose_origin(data), setup.preprocessing.outliers)
        fitter, guide, shares = setup.fitter, setup.guide, trials.shares(data.n_inputs)
        n_members = N_MEMBERS // (1 if data.n_rows < MANY_ROWS else 2)
        drawn = recipes.draw(shares, math.ceil(effort * n_members))
        copies = np.bincount(drawn, minlength=len(shares))
        shares = np.where(copies > 0, shares, 0) / shares[copies > 0].sum()
        corrections = trials.calibrate(shares)
        chosen = [trials.recipes[index] for index in drawn]
        fits = take(fitter.fit(chosen), np.s_[:, 0])

    # A power of two, so that similar ensembles share compiled queries.
    sizes = np.array([recipe.size for recipe in chosen])
    fits = resized(fits, min(fitter.largest, 1 << int(sizes.max() - 1).bit_length()))
    total = float(np.asarray(fitter.shared.rows.weights).sum())
    weights = np.append(total * shares[drawn] / copies[drawn], 1) / (total + 1)
    leaves = (
        calibration.widened(fits.member, corrections.width, corrections.max_log_diagonal),
        fitter.shared.projections,
        np.log(weights),
        np.diag(1 / (calibration.BACKGROUND * corrections.errors)),
        setup.preprocessing.whitening.completed(),
        setup.warp,
        _carrying_weight(fits.counts),
        guide and guide.no_noisier_than(corrections.errors),
    )
    model = Ensemble(*put_home(cast(leaves, data.dtype)))
    columns = InputColumns(indicators=data.schema.indicators if data.schema else ())
    model = dataclasses.replace(model, columns=columns).labelled(data)
    held_out = float(corrections.log_likelihood + setup.log_jacobian)
    return EnsembleResult(model, held_out, sizes, weights[:-1])


def _search(
    data: Data, support: Any, group_of: np.ndarray | None, trend: bool, key: Key, tick: Tick
) -> Contender:
    """All the recipes, tried in the best latent y."""

    def set_up(rows: Data, trend: bool = trend) -> Setup:
        return prepare(rows, group_of, trend, key.generator(), tick)

    found = choose_latent(data, support, set_up).with_all_recipes()
    if found.setup.guide is None:
        return found
    shares, fitter = found.trials.shares(data.n_inputs), found.setup.fitter
    sizes, reads, _ = zip(*found.trials.recipes)
    is_guided = np.array(reads) >= Reads.TREND
    is_useful = shares @ is_guided > LEAST_GUIDED
    has_room = recipes.largest_size(fitter.n_rows, data.n_inputs) > fitter.largest
    is_cramped = has_room and shares @ (~is_guided & np.equal(sizes, fitter.largest)) > MOST_CRAMPED
    if is_useful and not is_cramped:
        return found
    plain = Contender.of(found.data, set_up(found.data, trend=False)).with_all_recipes()
    return found if is_useful and found.score > plain.score else plain


def _carrying_weight(counts: np.ndarray) -> np.ndarray:
    """The numbers of the (K, M) components that hold rows, and a few more to round off."""
    count = -(-np.count_nonzero(counts >= EMPTY) // 32) * 32
    return np.sort(np.argsort(-counts.ravel(), stable=True)[:count]).astype(np.int32)


def _schema(x: Any, weights: Any) -> Schema | None:
    """That of a table, or of an array with gaps."""
    if as_table("x", x):
        return learn_schema([(x, weights)])
    array = to_floats("x", x)
    if (
        is_traced(array)
        or array.ndim not in (1, 2)
        or not np.isnan(array := np.asarray(array)).any()
    ):
        return None
    schema = learn_schema([(array, weights)])
    return schema if schema.indicators else None
