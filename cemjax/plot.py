"""Pictures of a model and of its fit. Each function takes and returns matplotlib Axes.

The pictures along an input vary that column over its range in `x`, and hold every other column at
its median or its commonest level. Columns are chosen by position or by name.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from cemjax.data.intervals import Interval, named_ends
from cemjax.data.queries import read_y, require_single
from cemjax.model.model import Predictor
from cemjax.prediction.mixture import Mixture, by_component, predict
from cemjax.tables.columns import find_column, labels, printable
from cemjax.tables.frames import require_paired
from cemjax.tables.schema import Levels, Numbers, Schema

try:
    from matplotlib import pyplot as plt
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.colors import PowerNorm
except ImportError as error:
    raise ImportError(
        'cemjax.plot needs matplotlib. In a clone of cemjax, run: pip install ".[plot]"'
    ) from error

__all__ = ["calibration", "convergence", "density", "experts", "gates"]

_RESOLUTION = 300
_MOST_POINTS = 5000
_MOST_IN_LEGEND = 10
_VISIBLE_WEIGHT = 0.05


def density(
    model: Predictor,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    input: int | str = 0,
    output: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Shade p(y | x) for one input and one output, under the data if `y` is given."""
    require_paired({"x": x, **named_ends("y", y)})
    sweep = _sweep(model, x, input)
    p = sweep.mixture.marginal(output)
    ax = _axes_with_data(ax, model, sweep, y, output)

    has_points = y is not None and np.isfinite(ax.dataLim.intervaly).all()
    reach = ax.dataLim.intervaly if has_points else np.array(p.interval(0.99))
    column = find_column("output", output, sweep.mixture.n_outputs, model.names.y)
    edges = _cell_edges(model, column, *_with_margin(reach))
    # The mass in each cell, unlike the density at its centre, misses no thin ridge.
    mass = np.diff(p.cdf(edges[:, None]), axis=0).clip(0)
    heights = mass / (edges[1] - edges[0])
    ax.imshow(
        heights,
        extent=(sweep.grid[0], sweep.grid[-1], edges[0], edges[-1]),
        origin="lower",
        aspect="auto",
        cmap="Blues",
        norm=PowerNorm(0.5, 0, np.quantile(heights.max(0), 0.9)),
    )
    return ax


def gates(model: Predictor, x: ArrayLike, *, input: int | str = 0, ax: Axes | None = None) -> Axes:
    """Draw each component's probability along one input."""
    sweep = _sweep(model, x, input)
    ax = ax or _new_axes()
    weights = np.asarray(by_component(model, sweep.mixture.weights))[0]
    lines = {
        str(m): ax.plot(sweep.grid, weights[:, m], color=f"C{m}")[0] for m in _visible(weights)
    }
    _label_sweep(ax, sweep, "p(component | x)")
    _legend(ax, lines, "component")
    ax.set_ylim(-0.02, 1.02)
    return ax


def experts(
    model: Predictor,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    input: int | str = 0,
    output: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw each expert's line and two deviations about it, wherever its gate is open.

    The colours are those of `gates`.
    """
    require_paired({"x": x, **named_ends("y", y)})
    sweep = _sweep(model, x, input)
    p = sweep.mixture.marginal(output)
    ax = _axes_with_data(ax, model, sweep, y, output)
    weights = np.asarray(by_component(model, p.weights))[0]
    cores = np.s_[:: p.n_components // weights.shape[1]]  # of heavy-tailed experts
    means, deviations = np.asarray(p.means)[0][:, cores], np.sqrt(np.asarray(p.covariances))[cores]
    column = find_column("output", output, sweep.mixture.n_outputs, model.names.y)
    at = model.link and model.link.select([column]).beside(sweep.grid)
    lines = {}
    for m in _visible(weights):
        line = np.where(_is_open(weights)[:, m], means[:, m], np.nan)
        band = (line + side * 2 * deviations[m] for side in (-1, 0, 1))
        low, line, high = (at.clipped(at.smooth(each)) if at else each for each in band)
        ax.fill_between(sweep.grid, low, high, color=f"C{m}", alpha=0.2, linewidth=0)
        lines[str(m)] = ax.plot(sweep.grid, line, color=f"C{m}", linewidth=2)[0]
    _legend(ax, lines, "component")
    return ax


def convergence(
    results: Any,
    *,
    quantity: Literal["log_likelihood", "objective"] = "log_likelihood",
    ax: Axes | None = None,
) -> Axes:
    """Draw the histories of fits against their passes over the data.

    Args:
        results: one result, a sequence or batch of them, or a mapping from labels to results.
        quantity: the field of the history to draw.
    """
    if quantity not in ("log_likelihood", "objective"):
        raise ValueError(f'quantity must be "log_likelihood" or "objective"; got {quantity!r}.')
    if not isinstance(results, Mapping):
        is_one = hasattr(results, "n_iter") and np.ndim(results.n_iter) == 0
        results = dict(enumerate([results] if is_one else results))
    ax = ax or _new_axes()
    lines = {}
    for label, result in results.items():
        steps = slice(int(result.n_iter) + 1)
        passes = np.asarray(result.history.n_passes)[steps]
        values = np.asarray(getattr(result.history, quantity))[steps]
        lines[str(label)] = ax.plot(passes, values, marker="o", markevery=[-1])[0]
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    _label(ax, "passes over the data", f"{quantity.replace('_', '-')} per row")
    _legend(ax, lines)
    return ax


def calibration(model: Predictor, x: ArrayLike, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw the share of `y` below each predicted quantile, for each output. Use held-out rows.

    A calibrated model's curve stays in the grey band with probability 0.95, by the
    Dvoretzky-Kiefer-Wolfowitz inequality.
    """
    p = predict(model, x)
    ranks = np.reshape(np.array(p.cdf(y)), (-1, p.n_outputs))
    if model.link is not None and model.link.censors:  # a point mass spreads over its ranks
        values = read_y("y", y, p.n_outputs, model.flat.y, None)[0]
        for k in range(p.n_outputs):
            from_y = np.ravel(np.exp(p.marginal(k).log_prob(Interval(values[..., k], np.inf))))
            ranks[:, k] += np.random.default_rng(k).random(len(ranks)) * (1 - from_y - ranks[:, k])
    ranks = np.sort(ranks, axis=0)
    if not len(ranks):
        raise ValueError("x has no rows to draw.")
    levels = np.linspace(0, 1, 201)
    slack = np.sqrt(np.log(2 / 0.05) / (2 * len(ranks)))
    ax = ax or _new_axes()
    ax.fill_between(levels, levels - slack, levels + slack, color="0.88", linewidth=0)
    ax.plot([0, 1], [0, 1], color="0.4", linestyle="--", linewidth=1)
    lines = {}
    for label, column in zip(labels("y", p.n_outputs, p.names), ranks.T):
        shares = np.searchsorted(column, levels, side="right") / len(column)
        lines[label] = ax.plot(levels, shares)[0]
    _label(ax, "predicted quantile", "share of y below it")
    _legend(ax, lines)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    return ax


class _Sweep(NamedTuple):
    """One input: its label, levels and data; G points over their range; (1, G) mixtures there."""

    label: str
    levels: list[str] | None
    data: np.ndarray
    grid: np.ndarray
    mixture: Mixture


def _sweep(model: Any, x: Any, input: int | str) -> _Sweep:
    require_single(model)
    rows = np.asarray(model.encode(x), np.float64).reshape(-1, model.n_inputs)
    if not len(rows):
        raise ValueError("x has no rows to draw.")
    schema = model.schema or Schema(model.names.x, (Numbers(0, False),) * model.n_inputs)
    column = find_column("input", input, len(schema.codings), schema.names)
    label, coding = labels("x", len(schema.codings), schema.names)[column], schema.codings[column]
    own, typical = list(schema.inputs_of([column])), np.median(rows, axis=0)
    typical[list(schema.indicators)] = 0  # the commonest level, and no gap
    queries, levels = np.tile(typical, (1, _RESOLUTION, 1)), None
    if isinstance(coding, Levels):  # each level takes a stretch of the axis
        levels = ["missing" if level is None else printable(level) for level in coding.levels]
        grid = np.linspace(-0.499, len(levels) - 0.501, _RESOLUTION)
        queries[..., own] = grid.round()[:, None] == 1 + np.arange(len(own))
        data = (
            rows[:, own] @ (1 + np.arange(len(own))) + np.arange(len(rows)) * 0.618 % 1 / 2 - 0.25
        )
    else:
        grid = queries[..., own[0]] = np.linspace(*_with_margin(rows[:, own[0]], 0.02), _RESOLUTION)
        data = np.where(rows[:, own[1:]].any(1), np.nan, rows[:, own[0]])
    return _Sweep(
        label, levels, data, grid, predict(model, queries[..., 0] if model.flat.x else queries)
    )


def _axes_with_data(
    ax: Axes | None, model: Predictor, sweep: _Sweep, y: Any, output: int | str
) -> Axes:
    width = sweep.mixture.n_outputs
    column, values = find_column("output", output, width, model.names.y), None
    if y is not None:  # of an `Interval`, only the exact values
        low, high = read_y("y", y, width, model.flat.y, model.names.y)
        values = np.where(high is None or low == high, low, np.nan).reshape(-1, width)[:, column]
    if values is not None and len(values) != len(sweep.data):
        raise ValueError(f"x has {len(sweep.data)} rows, but y has {len(values)}.")
    ax = ax or _new_axes()
    if values is not None:
        shown = np.linspace(0, len(values) - 1, min(len(values), _MOST_POINTS)).astype(int)
        ax.scatter(sweep.data[shown], values[shown], s=4, color="0.1", alpha=0.4, linewidths=0)
    _label_sweep(ax, sweep, labels("y", width, model.names.y)[column])
    return ax


def _label_sweep(ax: Axes, sweep: _Sweep, y: str) -> None:
    _label(ax, sweep.label, y)
    if sweep.levels:
        upright = sum(map(len, sweep.levels)) > 50
        ax.set_xticks(
            range(len(sweep.levels)), sweep.levels, parse_math=False, rotation=90 * upright
        )


def _cell_edges(model: Predictor, column: int, low: float, high: float) -> np.ndarray:
    """On a grid, each cell holds equally many values, or it would show as a stripe."""
    at = model.link and model.link.select([column]).beside(np.zeros(1))
    if not at or not (step := at.step[0]):
        return np.linspace(low, high, _RESOLUTION)
    height = step * np.ceil((high - low) / _RESOLUTION / step)
    first = at.through[0] + step * (np.floor((low - at.through[0]) / step) - 0.5)
    return np.arange(first, high + height, height)


def _with_margin(values: np.ndarray, margin: float = 0.08) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    room = margin * ((high - low) or abs(low) or 1)
    return low - room, high + room


def _is_open(weights: np.ndarray) -> np.ndarray:
    """Relative to the likeliest component, so that some are open even among hundreds."""
    return weights >= _VISIBLE_WEIGHT * weights.max(1, keepdims=True)


def _visible(weights: np.ndarray) -> np.ndarray:
    return np.flatnonzero(_is_open(weights).any(0))


def _new_axes() -> Axes:
    return plt.subplots(layout="constrained")[1]


def _label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)


def _legend(ax: Axes, lines: Mapping[str, Artist], title: str | None = None) -> None:
    if not 1 < len(lines) <= _MOST_IN_LEGEND:
        return
    # The labels go in afterwards, because a legend drops those that begin with an underscore.
    legend = ax.legend(lines.values(), ["-"] * len(lines), title=title, fontsize="small")
    for text, label in zip(legend.get_texts(), lines):
        text.set(text=label, parse_math=False)
