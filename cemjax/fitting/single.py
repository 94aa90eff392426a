"""`fit` and `initialize`: one data set, in memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from cemjax._backend.hardware import bucket
from cemjax._backend.placement import is_opaque, move_home, placed, put_home, stays_on_device
from cemjax._backend.programs import program, to_device
from cemjax._backend.progress import progress_bar
from cemjax._backend.threads import one_blas_thread
from cemjax._backend.trees import is_traced, readable, under_trace
from cemjax.data.checks import Data, read, read_validation, require_rows
from cemjax.data.packing import choose_origin, pack
from cemjax.data.rows import Rows
from cemjax.data.targets import with_support
from cemjax.fitting.options import Options, StaticOptions, TracedOptions, read_options
from cemjax.fitting.reports import report_outliers
from cemjax.fitting.result import FitResult
from cemjax.fitting.solve import Solution, first_start, solve
from cemjax.fitting.sources import DeviceRows, HostChunks, over_mesh, place
from cemjax.fitting.status import Status, warn_unless_converged
from cemjax.model.model import Model
from cemjax.tables.encoding import schema_for

T = TypeVar("T")

WORTH_THREADS = 1.5e8
"""Operations in a pass from which sharing it among CPU cores repays the cost of a host loop."""


@placed
def fit(
    key: ArrayLike,
    x: Any,
    y: Any,
    n_components: int,
    *,
    weights: Any = None,
    validation: tuple[Any, Any] | None = None,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> FitResult:
    """Fit p(y | x) as a mixture of `n_components` linear experts under Gaussian gates.

    Works under `jax.jit` and `jax.vmap`, where the data, `key`, `prior`, `tol`, `init` and `anneal`
    may be traced. Bad traced values then give `Status.INVALID_INPUT`. A fit that converges is
    differentiable in `x`, `y`, `weights` and `prior`; the derivative of any other is NaN.
    With `validation` or method="em", differentiating raises `ValueError`.

    Args:
        key: a JAX key or an integer seed.
        x: (N, Dx) or (N,). A table may have text, categories and gaps.
        y: (N, Dy) or (N,); or an `Interval` of two such.
        weights: (N,) row counts. A row of weight 0 is absent, whatever it holds. Weights that
            average less than 1 are scaled up to average 1.
        validation: rows (x, y) by which to stop early, and to choose the iteration and start.
        progress: whether to show a bar; by default, on long fits in a terminal or notebook.

    Keyword Args:
        gate: "full" (the default), "diagonal", "linear" or "constant".
        covariance: of the experts: "full" (the default), "diagonal", or "tied", one for all.
        tails: of the experts: "gaussian" (the default) or "heavy".
        support: a `Support` that bounds y or puts it on a grid; by default the whole line.
        gate_inputs, expert_inputs: the columns of x that each part reads, by position or name;
            by default all. With `init`, these six options default to its own.
        method: "accelerated" (the default), "cem", "thesis", "em", or an optax optimiser.
        prior: by default `Prior()`. "thesis" and "em" ignore its gate terms.
        n_init: how many starts to run to the end, of which the best is returned. By default there
            is one, and on a small problem a second: the most promising of several short runs.
        max_iter: the most iterations from each start; by default 1000.
        tol: stop when ten iterations gain less than this each, for each row; by default 1e-5.
            0 never stops.
        init: a model to start from, in place of `n_init` starts.
        freeze: "gates" or "experts", to keep those of `init`.
        anneal: a first inverse temperature in (0, 1], raised to 1 before the fit proper.
        mesh: devices over which to split the rows; by default, any that x is split over.

    Raises:
        ValueError: naming the argument that is wrong, and why.

    Example:
        >>> import numpy as np, cemjax
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-3, 3, 2000)
        >>> result = cemjax.fit(0, x, abs(x) + 0.1 * rng.normal(size=2000), 2)
        >>> np.sort(result.model.parameters().Gamma.ravel()).round(1)
        array([-1.,  1.])
    """
    return fit_data(
        key, read_rows(x, y, weights, validation, options), n_components, progress, **options
    )


def fit_data(
    key: ArrayLike,
    pieces: Sequence[Data],
    n_components: Any,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> FitResult:
    """`fit`, for what `read_rows` gives."""
    static, traced = _read(key, pieces, n_components, options)
    with progress_bar(progress, "passes") as tick:
        solution = _with_source(solve, static, traced, pieces, tick)
    return conclude(solution, pieces[0], pieces[:1], pieces[1:], traced.origin)


@placed
def initialize(
    key: ArrayLike,
    x: Any,
    y: Any,
    n_components: int,
    *,
    weights: Any = None,
    **options: Unpack[Options],
) -> Model:
    """The model from which `fit`, with the same options, climbs to its result.

    Where `fit` would search among starts, finding it costs a whole fit. With `n_init`, it is the
    first start, and costs no passes.
    """
    [data] = read_rows(x, y, weights, None, options)
    static, traced = _read(key, [data], n_components, options)
    return put_home(_with_source(first_start, static, traced, [data])).labelled(data)


def conclude(
    solution: Solution, layout: Data, pieces: Iterable[Data], held_out: Sequence[Data], origin: Any
) -> FitResult:
    """Say what the user should know of one fit. `pieces` are read only to name far rows."""
    result = solution.result
    if not is_traced(result):
        if readable(result.status) == Status.INVALID_INPUT:
            raise ValueError("x, y and weights must be finite, and some weights positive.")
        report_outliers(pieces, origin, readable(solution.outliers), held_out)
        warn_unless_converged(result.status)
        result = result if isinstance(result.status, jax.Array) else move_home(to_device(result))
    return result.labelled(layout)


def read_rows(x: Any, y: Any, weights: Any, validation: Any, options: Options) -> list[Data]:
    """The training rows and any to validate on, encoded, checked and with latent y."""
    data = read(x, y, weights, schema_for([(x, weights)], options.get("init")))
    require_rows(data)
    return with_support([data, *read_validation(validation, data)], options)


def _read(
    key: ArrayLike, pieces: Sequence[Data], n_components: int, options: Options
) -> tuple[StaticOptions, TracedOptions]:
    origin = choose_origin(pieces[0])
    return read_options(key, pieces[0], n_components, options, origin, stops_early=len(pieces) > 1)


def _with_source(
    function: Callable[..., T],
    static: StaticOptions,
    traced: TracedOptions,
    pieces: Sequence[Data],
    *host_only: Any,
) -> T:
    """`function(static, traced, source)`, for the source that suits these rows."""
    n_rows, n_devices = sum(piece.n_rows for piece in pieces), static.n_devices
    arrays, n_scores = [piece.arrays for piece in pieces], len(pieces)
    if is_opaque(arrays):
        # Packed apart, since joining rows that are split would move them between devices.
        parts = [
            place(static, pack([piece], traced.origin, piece.n_rows, n_scores)) for piece in pieces
        ]
        return _in_one_program(function, static, traced, parts)
    if static.spans_processes:
        raise ValueError(
            "mesh spans several processes, so x and y must be global arrays. Build them from "
            "each process's rows with jax.make_array_from_process_local_data."
        )
    is_staged = under_trace(traced)
    if not is_staged and _suits_threads(static, n_rows):
        with one_blas_thread():
            return function(static, traced, HostChunks(static, pieces, traced.origin), *host_only)

    rows = pack(pieces, traced.origin, n_devices * bucket(-(-n_rows // n_devices)), n_scores)
    source = DeviceRows(rows, None if static.mesh else np.int32(n_rows), (pieces[0], traced.origin))
    if not is_staged:
        return function(static, traced, source, *host_only)
    if not stays_on_device(arrays):
        source.summarize()  # for its checks, which traced code cannot make
    return _in_one_program(function, static, traced, [place(static, rows)])


def _suits_threads(static: StaticOptions, n_rows: int) -> bool:
    """With few rows the update, which one core makes, would take most of the time."""
    n_threads = static.hardware.n_threads
    is_large = (
        n_rows * static.architecture.work_per_row > WORTH_THREADS and n_rows >= 2048 * n_threads
    )
    return is_large and not (
        static.hardware.is_accelerator or static.mesh or static.method.has_line_search
    )


@program(maps=2000, n_static=2)
def _in_one_program(
    function: Callable[..., T], static: StaticOptions, traced: TracedOptions, parts: Sequence[Rows]
) -> T:
    def local(rows: Rows, traced: TracedOptions) -> T:
        return function(static._replace(mesh=None), traced, DeviceRows(rows))

    return over_mesh(static, local, parts, traced)
