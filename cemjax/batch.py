"""`fit_many`: a fit for each of many data sets, in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from cemjax import lanes
from cemjax.arrays import stays_on_device
from cemjax.data import Data, read, require_alike
from cemjax.lanes import Lanes
from cemjax.loop import Plan
from cemjax.options import read_options
from cemjax.packing import choose_origin, pack, pack_on_device
from cemjax.progress import progress_bar
from cemjax.result import FitResult
from cemjax.sizes import bucket
from cemjax.stages import Request
from cemjax.status import Status, warn_unless_converged
from cemjax.strays import report_strays
from cemjax.table import ROWS, Table
from cemjax.trees import take, under_trace


def fit_many(
    key: ArrayLike,
    xs: Any,
    ys: Any,
    n_components: int,
    *,
    weights: Any = None,
    validation: tuple[Any, Any] | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> FitResult:
    """Fit each data set. Fit i is `fit(jax.random.fold_in(key, i), xs[i], ys[i], ...)`.

    A set with bad values gets `Status.INVALID_INPUT`, and changes nothing for the others.

    Args:
        xs, ys: stacked arrays, (S, N, Dx) and (S, N, Dy), or lists of sets of any lengths. The
            column axis may be left out.
        weights, validation: as for `fit`, stacked or listed like `xs`.
        batch_size: how many fits each core or device holds at once; by default, what suits it.
        **options: as for `fit`. `init` and each field of `prior` are shared, or have a leading
            axis of S. A `mesh` splits the sets over its devices.

    Returns:
        A result whose fields have a leading axis; `result[i]` is fit i.
    """
    if validation is not None and len(validation) != 2:
        raise ValueError("validation must be a pair (xs, ys).")
    parts = [_Sets(xs, ys, weights)]
    parts += [] if validation is None else [_Sets(*validation, None, held_out=True)]
    first, n_sets = parts[0].layout, len(parts[0])
    for part in parts[1:]:
        require_alike("validation", part.layout, first.n_inputs, first.n_outputs, first.names)
        if len(part) != n_sets:
            raise ValueError(f"validation must have {n_sets} sets, like xs; got {len(part)}.")
    plan, request, n_init = read_options(
        key, first, n_components, options, stops_early=len(parts) > 1, batched=True
    )
    request = lanes.spread(request, n_sets)
    if under_trace(request) or any(part.on_device for part in parts):
        return _fit_unread(plan, parts, request, n_init, batch_size).labelled(
            first.flat, first.names
        )

    lengths = np.sum([part.lengths for part in parts], 0)
    capacities = np.array([bucket(length) for length in lengths.tolist()])
    groups = [np.flatnonzero(capacities == capacity) for capacity in np.unique(capacities)]
    origins = parts[0].origins()
    outcomes = []
    with progress_bar(progress, "fits", n_sets) as tick:
        for sets in groups:
            capacity = int(capacities[sets[0]])
            columns = first.n_inputs, first.n_outputs
            width = lanes.choose_width(plan, len(sets), capacity, *columns, batch_size)
            load = _loader(parts, sets, request._replace(origin=origins), lengths, capacity)
            outcomes.append(lanes.run(plan, load, len(sets), width, n_init, tick))
    outcome = take(lanes.join(outcomes), np.argsort(np.concatenate(groups)))

    fitted = outcome.result.status < Status.INVALID_INPUT
    if len(with_strays := np.flatnonzero(outcome.fences.drops.any(-1) & fitted)):
        index, more = with_strays[0], len(with_strays) - 1
        where = f" of set {index}" + f" (and likewise of {more} more)" * (more > 0)
        pieces = [part[index] for part in parts]
        report_strays(pieces, origins[index], take(outcome.fences, index), where)
    warn_unless_converged(outcome.result.status)
    return jax.device_put(outcome.result).labelled(first.flat, first.names)


class _Sets:
    """Data sets with the same columns, stacked or listed."""

    def __init__(self, xs: Any, ys: Any, weights: Any, held_out: bool = False) -> None:
        self.stack: Data | None = None
        self.listed: list[Data] = []
        given = [each for each in (xs, ys, weights) if each is not None]
        if any(isinstance(each, list | tuple) for each in given):
            if len({len(each) for each in given}) > 1:
                raise ValueError(
                    "xs, ys and weights must have the same number of sets; "
                    f"got {[len(each) for each in given]}."
                )
            for index, rows in enumerate(zip(*given)):
                try:
                    self.listed.append(read(*rows, held_out=held_out))
                except ValueError as error:
                    raise ValueError(f"In set {index}: {error}") from None
                data, first = self.listed[-1], self.listed[0]
                require_alike(f"set {index}", data, first.n_inputs, first.n_outputs, first.names)
        else:
            self.stack = read(xs, ys, weights, stacked=True, held_out=held_out)
        if len(self) == 0:
            raise ValueError("xs and ys hold no data sets.")
        self.layout = self.stack or max(self.listed, key=lambda data: data.dtype.itemsize)

    def __len__(self) -> int:
        return len(self.listed) if self.stack is None else len(self.stack.x)

    def __getitem__(self, index: Any) -> Data:
        if self.stack is None:
            return self.listed[index]
        return self.stack.map(lambda array: array[index])

    @property
    def on_device(self) -> bool:
        return any(stays_on_device(*data[:3]) for data in self.listed or [self.layout])

    @property
    def lengths(self) -> np.ndarray:
        return np.broadcast_to([data.n_rows for data in self.listed or [self.layout]], len(self))

    def origins(self) -> np.ndarray:
        origins = [choose_origin(data) for data in self.listed or [self.layout]]
        return np.reshape(origins, (len(self), -1)).astype(self.layout.dtype)


def _loader(
    parts: Sequence[_Sets], sets: np.ndarray, request: Request, lengths: np.ndarray, capacity: int
) -> Callable[[np.ndarray], Lanes]:
    def table_of(index: Any) -> Table:
        return pack([part[index] for part in parts], request.origin[index], capacity, len(parts))

    def load(numbers: np.ndarray) -> Lanes:
        chosen = sets[numbers]
        if all(part.stack is not None for part in parts):
            table = table_of(chosen)
        else:
            table = jax.tree.map(lambda *leaves: np.stack(leaves), *map(table_of, chosen))
        folds, n_rows = chosen.astype(np.int32), lengths[chosen].astype(np.int32)
        return Lanes(table, lanes.of_lanes(request, chosen), folds, n_rows)

    return load


def _fit_unread(
    plan: Plan, parts: Sequence[_Sets], request: Request, n_init: int, batch_size: int | None
) -> FitResult:
    """Fit sets that are traced, or spread over devices, without the host seeing them."""
    stacks = [part.stack for part in parts if part.stack is not None]
    n_sets = len(parts[0])
    if len(stacks) < len(parts):
        raise ValueError("Under jit, or on a mesh, xs and ys must be stacked arrays, not lists.")
    if plan.mesh is not None and n_sets % plan.mesh.size:
        raise ValueError(f"{n_sets} sets do not divide among the {plan.mesh.size} devices of mesh.")
    table = pack_on_device(stacks)
    if plan.mesh is not None:
        table = jax.device_put(table, NamedSharding(plan.mesh, PartitionSpec(ROWS)))
    _, width, n_rows = table.values.shape
    request = request._replace(origin=np.zeros((1, width), table.values.dtype))
    every = Lanes(table, request, np.arange(n_sets, dtype=np.int32), np.full(1, n_rows, np.int32))
    columns = table.n_inputs, width - table.n_inputs
    at_once = lanes.choose_width(plan, n_sets, n_rows, *columns, batch_size)
    return lanes.solve(plan, at_once if lanes.in_step() else 1, every, n_init)
