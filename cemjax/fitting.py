"""`fit` and `initialize`: one data set, in memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from cemjax import chunks, programs
from cemjax.components import GateKind
from cemjax.data import Data, read, read_validation, require_rows, require_valid
from cemjax.drivers import best_of, pose, run_on_device, run_on_host
from cemjax.loop import Plan, State
from cemjax.model import Model
from cemjax.options import MAX_ITER, TOL, read_options
from cemjax.packing import choose_origin, pack, pack_on_device, require_in_range
from cemjax.priors import Prior
from cemjax.progress import Tick, progress_bar
from cemjax.result import FitResult
from cemjax.sizes import bucket, work_per_row
from cemjax.stages import Request
from cemjax.statistics import Statistics
from cemjax.status import Status, warn_unless_converged
from cemjax.strays import report_strays
from cemjax.survey import Extent
from cemjax.table import ROWS, Table
from cemjax.trees import is_traced, under_trace
from cemjax.workers import in_parallel, n_workers, on_cpu

WORTH_THREADS = 5e7
"""Operations in a pass from which sharing it among CPU cores repays the cost of a host loop."""


def fit(
    key: ArrayLike,
    x: Any,
    y: Any,
    n_components: int,
    *,
    weights: Any = None,
    gate: GateKind | None = None,
    method: Any = "accelerated",
    prior: Prior | None = None,
    n_init: int = 1,
    max_iter: int = MAX_ITER,
    tol: ArrayLike = TOL,
    init: Model | None = None,
    anneal: ArrayLike | None = None,
    validation: tuple[Any, Any] | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Fit p(y | x) as a mixture of `n_components` linear experts under Gaussian gates.

    Works under `jax.jit` and `jax.vmap`, with `n_components`, `gate`, `method`, `n_init`,
    `max_iter` and `mesh` static. Bad traced values then give `Status.INVALID_INPUT`.

    Args:
        key: a JAX key or an integer seed.
        x: (N, Dx) or (N,).
        y: (N, Dy) or (N,).
        weights: (N,) row counts. A row of weight 0 is absent, whatever it holds. Weights that
            average less than 1 are scaled up to average 1.
        gate: "full", "linear" or "constant"; by default that of `init`, or else "full".
        method: "accelerated", "cem", "thesis", "em", or an `optax.GradientTransformation`.
        prior: by default `Prior()`. "thesis" and "em" ignore its gate terms.
        n_init: how many starts to try. The one with the best objective is returned.
        tol: stop when ten iterations gain less than this each, for each row. 0 never stops.
        init: a model to start from, in place of `n_init` starts.
        anneal: a first inverse temperature in (0, 1], raised to 1 before the fit proper.
        validation: rows (x, y) by which to stop early, and to choose the iteration and start.
        mesh: devices over which to split the rows.
        progress: whether to show a bar; by default, on long fits in a terminal or notebook.

    Raises:
        ValueError: naming the argument that is wrong, and why.
    """
    return fit_data(
        key, read(x, y, weights), n_components, validation, progress, gate=gate, method=method,
        prior=prior, n_init=n_init, max_iter=max_iter, tol=tol, init=init, anneal=anneal, mesh=mesh,
    )  # fmt: skip


def fit_data(
    key: ArrayLike,
    data: Data,
    n_components: int,
    validation: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> FitResult:
    """`fit`, for rows that have been `read`."""
    pieces = [data, *read_validation(validation, data)]
    plan, request, n_init = read_options(
        key, data, n_components, options, stops_early=len(pieces) > 1
    )
    on_device = any(piece.on_device for piece in pieces)
    if not data.on_device:
        require_valid(data)
    require_rows(data)

    if on_device:
        request = request._replace(origin=np.zeros(data.n_inputs + data.n_outputs, data.dtype))
        result = _fit_unread(plan, pieces, request, n_init)
    else:
        request = request._replace(origin=choose_origin(data))
        with progress_bar(progress, "passes") as tick:
            fit_from_host = (
                _fit_in_threads if _suits_threads(plan, data, request) else _fit_on_device
            )
            result = fit_from_host(plan, pieces, request, n_init, tick)
    if not is_traced(result):
        if np.asarray(result.status) == Status.INVALID_INPUT:
            raise ValueError("x, y and weights must be finite, and some weights positive.")
        warn_unless_converged(result.status)
    return result.labelled(data.flat, data.names)


def initialize(
    key: ArrayLike,
    x: Any,
    y: Any,
    n_components: int,
    *,
    weights: Any = None,
    gate: GateKind | None = None,
) -> Model:
    """The model from which `fit` makes its first start: k-means on x and y together."""
    data = read(x, y, weights)
    plan, request, _ = read_options(key, data, n_components, {"gate": gate, "max_iter": 0})
    require_rows(data)
    if not data.on_device:
        require_valid(data)
    request = request._replace(origin=(origin := choose_origin(data)))
    table = pack_on_device([data]) if data.on_device else pack([data], origin, data.n_rows, 1)
    if data.on_device or is_traced(request):
        problem, state = programs.begin(plan, table, request, np.int32(0))
    else:
        problem, [state] = pose(plan, chunks.survey_whole(data, origin, table), request, 1)
    (experts, gates), whitening = jax.device_put((state.trial, problem.units.whitening))
    return Model(experts, gates, whitening, data.flat, data.names)


def _suits_threads(plan: Plan, data: Data, request: Request) -> bool:
    work = data.n_rows * work_per_row(plan.n_components, data.n_inputs, data.n_outputs)
    large = work > WORTH_THREADS and data.n_rows >= 256 * n_workers()
    return large and on_cpu() and not (plan.mesh or plan.method.searches or under_trace(request))


def _fit_unread(plan: Plan, pieces: list[Data], request: Request, n_init: int) -> FitResult:
    """Fit rows that are traced, or spread over devices, without the host seeing them."""
    table = pack_on_device(pieces, 1 if plan.mesh is None else plan.mesh.size)
    return programs.solve(plan, _place(plan, table), request, n_init)


def _place(plan: Plan, table: Table) -> Table:
    if plan.mesh is None:
        return jax.device_put(table)
    return jax.device_put(table, NamedSharding(plan.mesh, PartitionSpec(None, ROWS)))


def _fit_on_device(
    plan: Plan, pieces: list[Data], request: Request, n_init: int, tick: Tick
) -> FitResult:
    """Hand all the rows to the devices, and loop there."""
    if plan.mesh is not None and plan.mesh.is_multi_process:
        raise ValueError(
            "mesh spans several processes, so x and y must be global arrays. Build them from "
            "each process's rows with jax.make_array_from_process_local_data."
        )
    n_rows, n_devices = sum(piece.n_rows for piece in pieces), plan.mesh.size if plan.mesh else 1
    table = pack(pieces, request.origin, n_devices * bucket(-(-n_rows // n_devices)), len(pieces))
    surveyed = chunks.survey_whole(pieces[0], request.origin, table)
    if under_trace(request):
        return programs.solve(plan, _place(plan, table), request, n_init)
    problem, starts = pose(plan, surveyed, request, n_init)
    report_strays(pieces, request.origin, problem.units.fences)
    table = _place(plan, table)
    return best_of(run_on_device(plan, table, n_rows, problem, state, tick) for state in starts)


def _fit_in_threads(
    plan: Plan, pieces: list[Data], request: Request, n_init: int, tick: Tick
) -> FitResult:
    """Give each CPU core an equal share of every pass."""
    data, workers = pieces[0], n_workers()
    n_rows = sum(piece.n_rows for piece in pieces)
    largest = chunks.largest_chunk(data.n_inputs + data.n_outputs)
    size = -(-n_rows // (workers * -(-n_rows // (workers * largest))))
    groups = list(chunks.regroup(pieces, size))

    def load(group: list[Data]) -> tuple[Table, Extent]:
        table = pack(group, request.origin, bucket(size), len(pieces))
        return jax.device_put(table), chunks.extent_of(table)

    tables, extents = map(list, zip(*in_parallel(load, groups)))
    extent = chunks.combine(extents)
    require_in_range(data, request.origin, extent)
    survey = chunks.survey_of(lambda: map(jax.device_get, tables), extent)
    problem, starts = pose(plan, survey, request, n_init)
    report_strays(pieces, request.origin, problem.units.fences)
    whitened = in_parallel(partial(chunks.whiten, problem.units), tables)
    filled = jax.device_put(np.int32(size))

    def sweep(state: State) -> Iterator[Statistics]:
        for first in range(0, len(whitened), 16 * workers):
            some = whitened[first : first + 16 * workers]
            yield from in_parallel(lambda part: programs.measure(plan, state, part, filled), some)

    return best_of(run_on_host(plan, sweep, problem, state, tick) for state in starts)
