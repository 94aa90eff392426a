"""p(y | x) for some rows of x, as an object that answers questions."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cemjax._backend import xp
from cemjax._backend.keys import read_key
from cemjax._backend.linalg import gram
from cemjax._backend.placement import move_home, placed, stays_on_device
from cemjax._backend.programs import program
from cemjax._backend.trees import is_traced, readable
from cemjax.data.queries import (
    Shape,
    centred,
    pair_rows,
    read_probabilities,
    read_x,
    read_y,
    require_aligned,
    require_single,
    to_latent,
    upper_latent,
)
from cemjax.model.model import Predictor
from cemjax.model.noise import LADDER
from cemjax.model.support import Link
from cemjax.model.whitening import Scaling
from cemjax.prediction import linked, modes, moments, quantiles, regions, sampling, unscaling
from cemjax.prediction.blocks import Outputs, factors, link_of, scaling_of
from cemjax.prediction.frame import Frame
from cemjax.prediction.runner import Query, QueryRows, evaluate, with_trend
from cemjax.tables.columns import find_columns
from cemjax.tables.frames import Indexes

EXTREME = 4
"""In deviations of latent y: about as far out as the rows of a large table reach."""


@placed
def predict(model: Predictor, x: Any) -> "Mixture":
    """p(y | x) for each row of `x`. Nothing is computed until the result is queried.

    Args:
        model: a `Model` or an `Ensemble`.
        x: (..., Dx), or (...) if the model was fitted on a flat x; or a table like the one
            that it was fitted to.

    Example:
        >>> import cemjax
        >>> model = cemjax.Model.from_joint([1], [[0, 0]], [[[1, 0.8], [0.8, 1]]], inputs=[0])
        >>> p = cemjax.predict(model, [[1.0]])
        >>> print(f"{p.mean().item():.2f} +- {p.std().item():.2f}")
        0.80 +- 0.60
    """
    rows = read_x(model, x)
    outputs = Outputs(tuple(range(len(model.whitening.y.scale))))
    return Mixture(model, move_home(rows), (), outputs, model.flat.y, pair_rows("x", x, rows))


def log_prob(model: Predictor, x: Any, y: Any) -> Array:
    """log p(y | x) of Eq. 7.15 for each row, in the user's units."""
    return predict(model, x).log_prob(y)


def by_component(model: Predictor, shares: Array) -> Array:
    """(..., M S) probabilities of a `Mixture`'s Gaussians, as those of the model's M components."""
    architecture = model.architecture
    if not architecture.heavy_tails:
        return shares
    return shares.reshape(*shares.shape[:-1], architecture.n_components, len(LADDER)).sum(-1)


def _remembered(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Like `functools.cached_property`, but keeps no tracer, which could outlive its trace."""

    @wraps(method)
    def recall(self: Any) -> Any:
        known, name = vars(self), method.__name__
        value = known[name] if name in known else method(self)
        return value if is_traced(value) else known.setdefault(name, value)

    return recall


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["_model", "_x", "_given"],
    meta_fields=["_outputs", "_flat"],
    # In the tree's structure, row labels would force a compile for each table.
    drop_fields=["_indexes"],
)
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Mixture:
    """One Gaussian mixture in y for each row of x. `predict` makes it.

    It holds the model, the rows and any trend at them; each query works through those in blocks.
    Below, "..." is `shape`, and the Dy axes are absent if y was flat. Results are JAX arrays,
    except that an eager call returns NumPy float64 where y's shift or scale is beyond float32.

    If the model has a support, the Gaussians are over a latent y, and so are `means` and
    `covariances`. Every other answer is about the user's y.
    """

    _model: Predictor
    _x: Any
    _given: tuple[Any, ...]
    _outputs: Outputs
    _flat: bool
    _indexes: Indexes = ()

    @property
    def shape(self) -> Shape:
        """The shape of the rows."""
        return QueryRows(self._x, self._given, ()).shape

    @property
    def n_components(self) -> int:
        return self._model.architecture.n_gaussians

    @property
    def n_outputs(self) -> int:
        return len(self._outputs.kept)

    @property
    def names(self) -> tuple[str, ...] | None:
        """The names of the outputs, if the model has them."""
        names = self._model.names.y
        return names and tuple(names[i] for i in self._outputs.kept)

    @property
    @placed
    def weights(self) -> Array:
        """(..., M) probabilities of the components."""
        return unscaling.unitless(self._evaluate(moments.weights))

    @property
    @placed
    def means(self) -> Array:
        """(..., M, Dy) means of the components."""
        return unscaling.locations(self._per_output(self._evaluate(moments.means)), self._scaling)

    @property
    @placed
    def covariances(self) -> Array:
        """(M, Dy, Dy) covariances of the components, which all rows share."""
        require_single(self._model)
        covariances: Any = _component_covariances(self._outputs, self._model)
        covariances = readable(covariances)
        return self._areas(covariances, self._scaling)

    @placed
    def log_prob(self, y: Any) -> Array:
        """(...) log densities of (..., Dy) `y`, whose leading axes broadcast against the rows.

        At a point mass, on a grid and for an `Interval`, these are log probabilities.
        """
        low, high = self._read_y(y)
        log_p = self._evaluate(moments.log_prob, *self._observed(low, high))
        is_inferred = self._link is not None and self._link.inferred
        if is_inferred and (is_traced(log_p) or xp.isinf(log_p).any()):
            log_p = linked.with_leak(log_p, low, high, self._frame)
        return unscaling.unitless(log_p)

    @placed
    def posterior(self, y: Any) -> Array:
        """(..., M) probabilities of the components once `y` is known."""
        return unscaling.unitless(
            self._evaluate(moments.posterior, *self._observed(*self._read_y(y)))
        )

    @placed
    def mean(self) -> Array:
        """(..., Dy) conditional means."""
        return unscaling.locations(self._per_output(self._moment("mean")), self._outer_scaling)

    @placed
    def covariance(self) -> Array:
        """(..., Dy, Dy) conditional covariances."""
        return self._areas(self._moment("covariance", self.n_outputs), self._outer_scaling)

    @placed
    def std(self) -> Array:
        """(..., Dy) conditional standard deviations."""
        return self._lengths(self._moment("std"))

    @placed
    def mode(self) -> Array:
        """(..., Dy) highest points: the best of the bound ascents from every component's mean.

        With more than 64 components, ascents start from each row's 16 tallest and 16 heaviest.
        A bound is the mode if its point mass is at least a half.
        """
        return self._locations(
            self._evaluate(modes.mode, frame=self._frame, footprint=4, most_pairs=modes.MOST_STARTS)
        )

    @placed
    def cdf(self, y: ArrayLike) -> Array:
        """(..., Dy) probabilities that each output is at most its entry of `y`."""
        return unscaling.unitless(self._per_output(self._evaluate(moments.cdf, self._at_most(y))))

    @placed
    def log_cdf(self, y: ArrayLike) -> Array:
        """The log of `cdf`, accurate far into both tails."""
        return self._log_tail(y, 1.0)

    @placed
    def log_sf(self, y: ArrayLike) -> Array:
        """(..., Dy) log probabilities that each output exceeds its entry of `y`."""
        return self._log_tail(y, -1.0)

    @placed
    def crps(self, y: ArrayLike) -> Array:
        """(..., Dy) continuous ranked probability scores, in y's units. Lower is better.

        Exact for up to 640 components. Beyond that, or with a support, it needs quadrature.
        """
        values = centred(self._exact(y), self._outer_scaling.origin)
        return self._lengths(
            self._evaluate(
                self._kernels.crps, values, frame=self._frame, most_pairs=moments.MOST_FOR_PAIRS
            )
        )

    @placed
    def quantile(self, q: ArrayLike) -> Array:
        """The quantiles of each output, of shape `q.shape + (..., Dy)`; at 0 and 1, its bounds."""
        levels = read_probabilities("q", q)
        side = 1 - 2 * (levels > 0.5).astype(levels.dtype)
        return self._locations(self._quantiles((1 - side) / 2 + side * levels, side))

    @placed
    def interval(self, level: ArrayLike = 0.9) -> tuple[Array, Array]:
        """The central (low, high) of each output, each of shape `level.shape + (..., Dy)`."""
        tail = (1 - read_probabilities("level", level)) / 2
        side = np.reshape([1.0, -1.0], (2,) + (1,) * tail.ndim)
        ends = self._quantiles(tail[None], side)  # unpacking would fetch them, if they are split
        return self._locations(ends[0]), self._locations(ends[1])

    @placed
    def highest_density_region(self, level: ArrayLike = 0.9) -> tuple[Array, Array]:
        """The shortest set with probability `level`, for one output. At 0 it is empty.

        Returns:
            (low, high), each of shape `level.shape + (..., M)`: disjoint intervals in increasing
            order, padded with NaN. With a support there is room for M + 2, and a point mass may
            be an interval of no length. With more than 64 components, the region covers at most
            the 12 highest peaks.
        """
        if self.n_outputs > 1:
            raise ValueError(
                f"A highest-density region needs one output, but there are {self.n_outputs}. "
                "Choose one with `marginal`."
            )
        levels = self._in_front(read_probabilities("level", level))
        kernel = regions.highest_density_region
        ends = self._evaluate(
            kernel,
            levels,
            frame=self._frame,
            footprint=regions.FOOTPRINT,
            most_pairs=regions.MOST_SEARCHED,
        )
        low, high = (unscaling.seen(ends[..., end, :], self._scaling, self._link) for end in (0, 1))
        return low, high

    @placed
    def sample(self, key: Array | int, shape: int | Sequence[int] = ()) -> Array:
        """Independent draws of shape `shape + (..., Dy)`.

        Gradients pass through the chosen component's mean and spread, but not through its choice.
        """
        leading = tuple(np.atleast_1d(shape).tolist())
        if not all(isinstance(size, int) and size >= 0 for size in leading):
            raise ValueError(f"shape must hold non-negative integers; got {shape!r}.")
        words, draws = read_key(key), (*leading, *self.shape, 1)
        arange = jnp.arange if is_traced(self, words) or stays_on_device(self._x) else np.arange
        counter = arange(math.prod(draws), dtype=np.uint32).reshape(draws)
        return self._locations(self._evaluate(sampling.sample, counter, shared=(words,)))

    def marginal(self, outputs: int | str | Iterable[int | str]) -> Self:
        """The mixture over some outputs, by position or name. A bare one gives a flat y."""
        is_bare = isinstance(outputs, str) or not np.iterable(outputs)
        kept = self._find("outputs", outputs)
        if not kept:
            raise ValueError("outputs must list at least one output.")
        selection = self._outputs._replace(kept=kept)
        return dataclasses.replace(self, _outputs=selection, _flat=self._flat or is_bare)

    @placed
    def given(self, values: Mapping[Any, ArrayLike]) -> Self:
        """The mixture over the other outputs, once some are known.

        Args:
            values: from an output's position or name to its (...) values, which broadcast against
                the rows.
        """
        if not hasattr(values, "items"):
            raise TypeError("values must map outputs to their values, as in given({1: values}).")
        known = self._find("values", list(values))
        kept = tuple(i for i in self._outputs.kept if i not in known)
        if not kept:
            raise ValueError("values gives every output, which leaves none to predict.")
        mixture = self
        for i, (label, value) in zip(known, values.items()):
            name, scaling = f"values[{label!r}]", scaling_of(self._model, (i,))
            column = _without_ends(name, *read_y(name, value, 1, flat=True, names=None))
            require_aligned(name, column.shape[:-1], True, mixture.shape, self._model.flat.x)
            indexes = pair_rows(name, value, column, mixture._indexes)
            link: Any = link_of(self._model, (i,))
            latent, observed = to_latent(column, None, link, scaling)
            if link and link.inferred:
                latent = _at_the_edge(column, latent, observed, link, scaling)
            elif observed and not is_traced(observed) and xp.isinf(observed.log_jacobian).any():
                raise ValueError(f"{name} must lie in {link.support}.")
            given = (*mixture._given, (latent, observed))
            mixture = dataclasses.replace(mixture, _given=given, _indexes=indexes)
        return dataclasses.replace(mixture, _outputs=Outputs(kept, self._outputs.known + known))

    def __repr__(self) -> str:
        if not hasattr(self._x, "shape"):  # as in a tree of axes or shardings
            return f"Mixture({self._model}, {self._x}, {self._given})"
        outputs = f"outputs={list(self.names)}" if self.names else f"n_outputs={self.n_outputs}"
        return f"Mixture(shape={self.shape}, n_components={self.n_components}, {outputs})"

    def _evaluate(
        self,
        kernel: Callable[..., Array],
        *values: Any,
        shared: tuple = (),
        frame: Frame | None = None,
        **sizes: Any,
    ) -> Any:
        require_single(self._model)
        query = Query(kernel, self._outputs, **sizes)
        return evaluate(
            query, self._model, frame, QueryRows(self._inputs, self._given, values), shared
        )

    def _quantiles(self, tail: Any, side: Any) -> Any:
        return self._evaluate(quantiles.quantile, self._in_front(tail), self._in_front(side))

    def _in_front(self, values: Any) -> Any:
        """`values` as one column, on axes that come before those of the rows."""
        shape = values.shape + (1,) * (len(self.shape) + 1)
        return values.astype(self._x.dtype).reshape(shape)

    def _moment(self, name: str, footprint: int = 1) -> Any:
        footprint *= 1 if self._link is None else linked.N_NODES
        return self._evaluate(getattr(self._kernels, name), frame=self._frame, footprint=footprint)

    def _log_tail(self, y: Any, side: float) -> Array:
        log_mass = self._evaluate(
            moments.log_tail, self._at_most(y), self._in_front(np.array(side))
        )
        return unscaling.unitless(self._per_output(log_mass))

    def _read_y(self, y: Any) -> tuple[Any, Any]:
        require_single(self._model)
        low, high = read_y("y", y, self.n_outputs, self._flat, self.names)
        require_aligned("y", low.shape[:-1], self._flat, self.shape, self._model.flat.x)
        pair_rows("y", y, low, self._indexes)
        return low, high

    def _exact(self, y: Any) -> Any:
        return _without_ends("y", *self._read_y(y))

    def _at_most(self, y: Any) -> Any:
        return upper_latent(self._exact(y), self._link, self._scaling.origin)

    def _observed(self, low: Any, high: Any) -> Any:
        is_joint = self.n_outputs > 1 and self._model.architecture.experts.kind != "diagonal"
        if high is not None and is_joint:
            raise ValueError(
                'An Interval of several outputs needs a model with covariance="diagonal". Choose '
                "one output with `marginal`."
            )
        return to_latent(low, high, self._link, self._scaling)

    def _find(self, argument: str, labels: Any) -> tuple[int, ...]:
        """The model's numbers for outputs that are named, or counted within this mixture."""
        require_single(self._model)
        kept = self._outputs.kept
        return tuple(kept[i] for i in find_columns(argument, labels, len(kept), self.names))

    @property
    def _scaling(self) -> Scaling:
        return scaling_of(self._model, self._outputs.kept)

    @property
    def _link(self) -> Link | None:
        require_single(self._model)
        return link_of(self._model, self._outputs.kept)

    @property
    @_remembered
    def _inputs(self) -> Any:
        return with_trend(self._model, self._x)

    @property
    @_remembered
    def _frame(self) -> Any:
        return self._link and Frame.of(self._link, self._scaling)

    @property
    def _kernels(self) -> Any:
        """Those for moments and scores. They answer in the units of `_outer_scaling`."""
        return moments if self._link is None else linked

    @property
    def _outer_scaling(self) -> Scaling:
        return self._scaling if self._frame is None else self._frame.outer

    def _per_output(self, values: Any) -> Any:
        return values[..., 0] if self._flat else values

    def _locations(self, values: Any) -> Array:
        return unscaling.seen(self._per_output(values), self._scaling, self._link)

    def _lengths(self, values: Any) -> Array:
        return unscaling.lengths(self._per_output(values), self._outer_scaling)

    def _areas(self, values: Any, scaling: Scaling) -> Array:
        return unscaling.areas(self._per_output(self._per_output(values)), scaling)


def _without_ends(argument: str, values: Any, high: Any) -> Any:
    if high is not None:
        raise ValueError(
            f"{argument} must hold values. Only log_prob and posterior take an Interval."
        )
    return values


def _at_the_edge(y: Any, latent: Any, observed: Any, link: Link, scaling: Scaling) -> Any:
    """Centred `latent` y. A value beyond a bound that was only a guess counts as an extreme one."""
    (low,), *_ = link.support.arrays(1)
    _, (offset,), (scale,) = readable(scaling)
    edge = xp.where(y <= float(low), offset - EXTREME * scale, offset + EXTREME * scale)
    return xp.where(xp.isinf(observed.log_jacobian), edge.astype(latent.dtype), latent)


@program(maps=30, n_static=1)
def _component_covariances(outputs: Outputs, model: Predictor) -> Array:
    kept = slice(len(outputs.known), None)
    return gram(factors(model, outputs)[1][:, kept, kept].mT)
