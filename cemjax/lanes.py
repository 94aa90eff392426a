"""Many fits side by side. A lane is one fit: its rows, its weights and its request.

On a CPU each core takes whole lanes, one after another, so their rows stay in its cache and a
finished lane costs nothing. On an accelerator lanes run in step under `vmap`, and those still
running are packed together as the others finish.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from cemjax import programs, stages
from cemjax.components import n_features
from cemjax.fences import Fences
from cemjax.loop import Plan, State
from cemjax.options import count
from cemjax.progress import Tick
from cemjax.result import FitResult
from cemjax.sizes import work_per_row
from cemjax.stages import Problem, Request
from cemjax.status import RUNNING
from cemjax.table import ROWS, Table
from cemjax.trees import take
from cemjax.workers import in_parallel, n_workers, on_cpu

T = TypeVar("T")

PASSES_PER_ROUND = 64
FEWEST_IN_STEP = 64
"""An accelerator gains nothing from packing fewer lanes than this."""


class Lanes(NamedTuple):
    """L fits. Every leaf has a leading axis of L, or of 1 if all the lanes share it."""

    table: Table
    request: Request
    fold: Any  # what to fold into the key
    n_rows: Any  # how many of the table's rows are not padding


class Ending(NamedTuple):
    result: FitResult
    fences: Fences


def in_step() -> bool:
    """Whether lanes run together under `vmap`."""
    return not on_cpu()


def map_lanes(plan: Plan, at_once: int, function: Callable[..., T], *arguments: Any) -> T:
    """Map `function` over lanes, `at_once` in step on each device of the plan's mesh."""
    leaves, structure = jax.tree.flatten(arguments)
    width = max(map(len, leaves))
    own = [leaf if len(leaf) == width else None for leaf in leaves]
    shared = [None if len(leaf) == width else leaf[0] for leaf in leaves]

    def local(own: list[Any], shared: list[Any]) -> T:
        def one(own: list[Any]) -> T:
            return function(
                *jax.tree.unflatten(structure, [b if a is None else a for a, b in zip(own, shared)])
            )

        return lax.map(one, own, batch_size=at_once if at_once > 1 else None)

    if plan.mesh is not None:
        specs = PartitionSpec(ROWS), PartitionSpec()
        return jax.shard_map(
            local, mesh=plan.mesh, in_specs=specs, out_specs=specs[0], check_vma=False
        )(own, shared)
    return local(own, shared)


def _request(lane: Lanes) -> Request:
    key = jax.random.wrap_key_data(lane.request.key, impl="threefry2x32")
    return lane.request._replace(key=jax.random.key_data(jax.random.fold_in(key, lane.fold)))


def _begin(plan: Plan, lane: Lanes, index: Array) -> tuple[Problem, State]:
    return programs.begin(plan._replace(mesh=None), lane.table, _request(lane), index)


@partial(jax.jit, static_argnums=(0, 1))
def begin(plan: Plan, at_once: int, lanes: Lanes, index: Array) -> tuple[Problem, State]:
    return map_lanes(plan, at_once, partial(_begin, plan), lanes, index[None])


@partial(jax.jit, static_argnums=(0, 1))
def advance(
    plan: Plan, at_once: int, lanes: Lanes, problem: Problem, state: State, until: Array
) -> State:
    def one(lane: Lanes, problem: Problem, state: State, until: Array) -> State:
        n_rows = None if at_once > 1 else lane.n_rows
        return programs.advance(plan._replace(mesh=None), lane.table, problem, state, n_rows, until)

    return map_lanes(plan, at_once, one, lanes, problem, state, until[None])


@partial(jax.jit, static_argnums=0)
def finish(plan: Plan, problem: Problem, state: State) -> Ending:
    # With no loop to keep apart, this needs no `shard_map`, on which jaxlib 0.11.2 crashes here.
    return Ending(jax.vmap(partial(stages.finish, plan))(problem, state), problem.units.fences)


@partial(jax.jit, static_argnums=(0, 1, 3))
def solve(plan: Plan, at_once: int, lanes: Lanes, n_init: int) -> FitResult:
    """All stages of all starts in one program, for rows that the host cannot read."""
    alone = plan._replace(mesh=None)
    return map_lanes(
        plan, at_once, lambda lane: programs.solve(alone, lane.table, _request(lane), n_init), lanes
    )


def _best(starts: Sequence[Ending]) -> Ending:
    """For each lane, the ending of its best start."""
    if len(starts) == 1:
        return starts[0]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *starts)
    merits = stacked.result._merit
    return take(stacked, (merits.argmax(0), np.arange(merits.shape[1])))


def _run_start(plan: Plan, at_once: int, lanes: Lanes, index: int) -> Ending:
    """Run every lane from one start to its end."""
    problem, state = begin(plan, at_once, lanes, np.int32(index))
    if at_once == 1:
        state = advance(plan, at_once, lanes, problem, state, np.int32(2**31 - 1))
        return jax.device_get(finish(plan, problem, state))

    numbers, n_devices = np.arange(len(state.status)), plan.mesh.size if plan.mesh else 1
    endings, until = None, 0
    while True:
        until += PASSES_PER_ROUND
        state = advance(plan, at_once, lanes, problem, state, np.int32(until))
        running = np.asarray(state.status) == RUNNING
        # Each width costs a compile, so it falls by a factor of four at a time.
        narrower = -(-len(numbers) // (4 * n_devices)) * n_devices
        if running.any() and (running.sum() > narrower or len(numbers) <= FEWEST_IN_STEP):
            continue
        found = jax.device_get(finish(plan, problem, state))
        endings = endings or jax.tree.map(np.array, found)
        for whole, part in zip(jax.tree.leaves(endings), jax.tree.leaves(found)):
            whole[numbers] = part
        if not running.any():
            return endings
        kept = np.argsort(~running, stable=True)[:narrower]
        numbers = numbers[kept]
        lanes, problem, state = jax.jit(of_lanes)((lanes, problem, state), kept)


def choose_width(
    plan: Plan, n_lanes: int, capacity: int, n_inputs: int, n_outputs: int, batch_size: Any = None
) -> int:
    """Lanes in one call to each device: a moment's work for a core, or a share of its memory."""
    n_lanes = -(-n_lanes // (plan.mesh.size if plan.mesh else 1))
    if batch_size is not None:
        return min(count("batch_size", batch_size), n_lanes)
    n_parameters = plan.n_components * (n_features(n_inputs) + n_outputs * (n_inputs + n_outputs))
    floats = 100 * n_parameters + 8 * plan.max_iter + 4 * capacity * (n_inputs + n_outputs + 2)
    if in_step():
        floats += 3 * capacity * (n_features(n_inputs) + plan.n_components * (4 + 2 * n_outputs))
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33)
        most = max(1, memory // (16 * floats))
        return -(-n_lanes // -(-n_lanes // most))
    work = (
        capacity
        * work_per_row(plan.n_components, n_inputs, n_outputs)
        * min(plan.max_iter + 1, 100)
    )
    most = max(1, min(32, 2**24 // floats, 10**10 // work, n_lanes // (2 * n_workers())))
    return 1 << (most.bit_length() - 1)


def run(
    plan: Plan,
    load: Callable[[np.ndarray], Lanes],
    n_lanes: int,
    width: int,
    n_init: int,
    tick: Tick,
) -> Ending:
    """Fit `n_lanes` lanes, `width` to a device at a time, building them by number with `load`."""
    at_once, n_devices = width if in_step() else 1, plan.mesh.size if plan.mesh else 1
    width *= n_devices
    if plan.mesh is not None and plan.mesh.is_multi_process:
        raise ValueError(
            "mesh spans several processes, where only fit and fit_many run, on global arrays "
            "built with jax.make_array_from_process_local_data."
        )

    def run_some(numbers: np.ndarray) -> Ending:
        lanes = load(np.resize(numbers, width))
        # A lane that only fills the call is given a bad tolerance, which ends it at once.
        tol = np.resize(lanes.request.tol, width)
        tol[len(numbers) :] = np.nan
        lanes = lanes._replace(request=lanes.request._replace(tol=tol))
        if plan.mesh is None:
            lanes = jax.device_put(lanes)
        ending = _best([_run_start(plan, at_once, lanes, k) for k in range(n_init)])
        tick(len(numbers))
        return take(ending, slice(len(numbers)))

    # Equal shares, so that no core is left idle at the end.
    shares = np.array_split(np.arange(n_lanes), -(-n_lanes // width))
    return join(in_parallel(run_some, shares) if plan.mesh is None else list(map(run_some, shares)))


def join(parts: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def spread(request: Request, n_lanes: int) -> Request:
    """`request` with a leading axis on every leaf: of 1, unless it has one for each lane."""
    prior = request.prior if request.prior.ndim > 1 else request.prior[None]
    init = request.init
    if init is not None and not init.batch_shape:
        init = take(init, None)
    for name, shape in (("prior", prior.shape[:-1]), ("init", init.batch_shape if init else (1,))):
        if shape not in ((1,), (n_lanes,)):
            raise ValueError(
                f"{name} must be shared, or have a leading axis of {n_lanes}; got {shape}."
            )
    shared = take(request._replace(prior=None, init=None), None)
    return shared._replace(prior=prior, init=init)


def of_lanes(tree: T, numbers: np.ndarray) -> T:
    """The given lanes of each leaf that is not shared."""
    return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[numbers], tree)
