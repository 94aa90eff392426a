"""Many fits in one call.

On a CPU each core takes whole fits, one after another, so their rows stay in its cache and a
finished fit costs nothing. On an accelerator they run in step, under `vmap`. Fits that are few or
long are made as `fit` makes them, with the host to set them up.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from cemjax._backend import xp
from cemjax._backend.placement import laid_out
from cemjax._backend.programs import program
from cemjax._backend.progress import Tick
from cemjax._backend.threads import in_parallel, one_blas_thread
from cemjax._backend.trees import concatenate, readable, take
from cemjax.data.rows import Rows
from cemjax.fitting.options import StaticOptions, TracedOptions, count
from cemjax.fitting.solve import Solution, solve
from cemjax.fitting.sources import DeviceRows
from cemjax.preparation.sample import extent_of

T = TypeVar("T")

FEW_FITS = 32
"""The host sets up so many in a twentieth of the time that compiling their set-up would take."""

FEWEST_IN_STEP = 64
"""Fewer small fits are made up to so many, which should still leave an accelerator mostly idle."""


class Batch(NamedTuple):
    """L fits. Every leaf has a leading axis of L, or of 1 if all the fits share it."""

    rows: Rows
    options: TracedOptions
    key_index: Any  # what to fold into the key
    n_rows: Any  # how many of the rows are not padding


class Group(NamedTuple):
    """The fits that share one program, which takes `width` of them at a time.

    Attributes:
        run: from the numbers of `width` fits, and how many of those are wanted, to their results.
    """

    numbers: np.ndarray
    width: int
    run: Callable[[np.ndarray, int], Any]


def run_groups(groups: Iterable[Group], tick: Tick, threaded: bool = True) -> Any:
    """The results of all fits, on the host and in the order of their numbers."""
    calls = [
        (group, share)
        for group in groups
        # Equal shares, so that no core is left idle at the end.
        for share in np.array_split(group.numbers, -(-len(group.numbers) // group.width))
    ]

    def call(job: tuple[Group, np.ndarray]) -> Any:
        group, share = job
        results = group.run(np.resize(share, group.width), len(share))
        results = take(readable(results), np.s_[: len(share)])
        tick(len(share))
        return results

    results = in_parallel(call, calls) if threaded else list(map(call, calls))
    return take(concatenate(results), np.argsort(np.concatenate([share for _, share in calls])))


def group_of_fits(
    static: StaticOptions,
    numbers: np.ndarray,
    load: Callable[[np.ndarray], Batch],
    capacity: int,
    batch_size: int | None,
) -> Group:
    """Fits of `capacity` rows, which `load` builds by number."""
    if static.spans_processes:
        raise ValueError(
            "mesh spans several processes, where only fit and fit_many run, on global arrays "
            "built with jax.make_array_from_process_local_data."
        )
    width, hardware = choose_width(static, len(numbers), capacity, batch_size), static.hardware
    is_few = len(numbers) <= FEW_FITS and batch_size is None and not hardware.is_accelerator
    if static.mesh is None and (is_few or _work(static, capacity) > hardware.work_per_call):
        return Group(
            numbers, 1, lambda one, _: take(_solve_on_host(static, take(load(one), 0)), None)
        )

    def run(numbers: np.ndarray, n_wanted: int) -> Solution:
        batch = load(numbers)
        # A fit that only fills the call is given a bad tolerance, which ends it at once.
        tol = np.resize(batch.options.tol, len(numbers))
        tol[n_wanted:] = -1
        return solve_batch(static, width, batch._replace(options=batch.options._replace(tol=tol)))

    return Group(numbers, width * static.n_devices, run)


def _solve_on_host(static: StaticOptions, fit: Batch) -> Solution:
    """The host cannot set up bad rows, so it is given good ones, and a tolerance that is bad."""
    with np.errstate(all="ignore"):
        extent = extent_of(fit.rows)
    if not (extent.valid and extent.n_rows):
        options = fit.options._replace(tol=-np.ones_like(fit.options.tol))
        fit = fit._replace(rows=fit.rows.map(xp.ones_like), options=options)
    with one_blas_thread():
        return readable(_solve_one(static, fit))


def _solve_one(static: StaticOptions, fit: Batch) -> Solution:
    options = fit.options._replace(key=fit.options.key.fold_in(fit.key_index))
    return solve(static._replace(mesh=None), options, DeviceRows(fit.rows, fit.n_rows))


def _work(static: StaticOptions, capacity: int) -> int:
    """Of a typical fit."""
    n_passes = min(static.max_iter + 1, 100) * static.n_init
    return capacity * static.architecture.work_per_row * n_passes


def choose_width(static: StaticOptions, n_fits: int, capacity: int, batch_size: Any = None) -> int:
    """Fits in one call to each device: a moment's work for a core, or a share of its memory."""
    architecture, hardware = static.architecture, static.hardware
    n_fits = -(-n_fits // static.n_devices)
    if batch_size is not None:
        return min(count("batch_size", batch_size), n_fits)
    floats = 100 * architecture.n_components * architecture.floats_per_component
    floats += 8 * static.max_iter + 4 * capacity * (architecture.n_inputs + architecture.n_outputs)
    if hardware.is_accelerator:
        floats += 3 * capacity * architecture.floats_per_row
        # Few widths, so that another number of fits seldom needs another program.
        fewest = min(FEWEST_IN_STEP, hardware.block_floats // floats)
        most = max(1, min(max(2 * n_fits - 1, fewest), hardware.batch_floats // floats))
        return 1 << (most.bit_length() - 1)
    limits = hardware.batch_floats // floats, hardware.work_per_call // _work(static, capacity)
    most = max(1, min(32, *limits, n_fits // (2 * hardware.n_threads)))
    return 1 << (most.bit_length() - 1)


@program(maps=2000, n_static=2)
def solve_batch(static: StaticOptions, width: int, batch: Batch) -> Solution:
    """Each fit from its set-up to its result, `width` at a time on each device."""
    return map_fits(static, width, partial(_solve_one, static), batch)


def map_fits(static: StaticOptions, width: int, function: Callable[[Any], T], fits: Any) -> T:
    """Map `function` over the leading axis of each leaf. One of length 1 is shared by all."""
    leaves, structure = jax.tree.flatten(fits)
    n_fits = max(map(len, leaves))
    own = [leaf if len(leaf) == n_fits else None for leaf in leaves]
    shared = [None if len(leaf) == n_fits else leaf[0] for leaf in leaves]

    def local(own: list[Any], shared: list[Any]) -> T:
        def one(own: list[Any]) -> T:
            return function(
                jax.tree.unflatten(structure, [b if a is None else a for a, b in zip(own, shared)])
            )

        in_step = min(width, n_fits // static.n_devices) if static.hardware.is_accelerator else None
        return lax.map(one, own, batch_size=in_step)

    if static.mesh is None:
        return local(own, shared)
    specs = PartitionSpec(static.mesh.axis_names), PartitionSpec()
    own = laid_out(own, static.mesh, *specs[0])
    return jax.shard_map(
        local, mesh=static.mesh, in_specs=specs, out_specs=specs[0], check_vma=False
    )(own, shared)


def with_batch_axis(options: TracedOptions, n_fits: int) -> TracedOptions:
    """`options` with a leading axis on every leaf: of 1, unless it has one for each fit."""
    init = options.init
    init = init if init is None or init.batch_shape else take(init, None)
    prior = jax.tree.map(lambda field: field if field.ndim else field[None], options.prior)
    shapes = [("prior", field.shape) for field in prior]
    for name, shape in [*shapes, ("init", init.batch_shape if init else (1,))]:
        if shape not in ((1,), (n_fits,)):
            raise ValueError(
                f"{name} must be shared, or have a leading axis of {n_fits}; got {shape}."
            )
    shared = take(options._replace(prior=None, init=None, origin=None), None)  # type: ignore[arg-type]
    origin = options.origin.reshape(-1, options.origin.shape[-1])
    return shared._replace(prior=prior, init=init, origin=origin)


def of_fits(tree: T, numbers: np.ndarray) -> T:
    """The given fits of each leaf that is not shared."""
    return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[numbers], tree)
