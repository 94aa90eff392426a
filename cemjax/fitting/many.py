"""`fit_many`: a fit for each of many data sets, in one call."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from cemjax._backend import xp
from cemjax._backend.hardware import bucket
from cemjax._backend.placement import is_opaque, laid_out, placed, put_home
from cemjax._backend.progress import progress_bar
from cemjax._backend.trees import cast, stack, take, under_trace
from cemjax.data.checks import Data, read, require_alike
from cemjax.data.packing import choose_origin, pack
from cemjax.data.rows import Rows
from cemjax.data.targets import (
    choose_link,
    has_intervals,
    in_latent,
    read_support,
    usual_span,
    with_support,
)
from cemjax.fitting import batching
from cemjax.fitting.batching import Batch, Group
from cemjax.fitting.options import Options, StaticOptions, TracedOptions, read_options
from cemjax.fitting.reports import report_outliers
from cemjax.fitting.result import FitResult
from cemjax.fitting.status import Status, warn_unless_converged
from cemjax.model.support import Link
from cemjax.tables.encoding import schema_for
from cemjax.tables.schema import Schema


@placed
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
    **options: Unpack[Options],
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

    Example:
        >>> import numpy as np, cemjax
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 3, 500))
        >>> fits = cemjax.fit_many(0, x, [[1], [2], [3]] * x + 0.1 * noise, 1)
        >>> fits.model.parameters().Gamma.ravel().round(1)
        array([1., 2., 3.])
    """
    if validation is not None and len(validation) != 2:
        raise ValueError("validation must be a pair (xs, ys).")
    each_weight = itertools.repeat(None) if weights is None else weights
    listed = list(zip(xs, each_weight)) if isinstance(xs, list | tuple) else []
    schema = schema_for(listed, options.get("init"))
    parts = [_Sets(xs, ys, weights, schema)]
    parts += [] if validation is None else [_Sets(*validation, None, schema, held_out=True)]
    first, n_sets = parts[0].layout, len(parts[0])
    for part in parts[1:]:
        require_alike("validation", part.layout, first)
        if len(part) != n_sets:
            raise ValueError(f"validation must have {n_sets} sets, like xs; got {len(part)}.")
    link = _make_latent(parts, options)
    first, origins = parts[0].layout._replace(link=link), parts[0].origins()
    static, traced = read_options(
        key, first, n_components, options, origins, stops_early=len(parts) > 1, batched=True
    )
    if options.get("mesh") is None and n_sets % static.n_devices:  # then the compiler shares them
        static = static._replace(mesh=None)
    traced = batching.with_batch_axis(traced, n_sets)
    if under_trace(traced) or is_opaque([data.arrays for part in parts for data in part.each]):
        return _in_one_program(static, traced, parts, batch_size).labelled(first)

    lengths = np.array([part.lengths for part in parts]).sum(0).astype(np.int32)
    capacities = np.array([bucket(length) for length in lengths.tolist()])

    def group_of(capacity: int) -> Group:
        def rows_of(index: Any) -> Rows:
            return pack([part[index] for part in parts], origins[index], capacity, len(parts))

        def load(sets: np.ndarray) -> Batch:
            if all(part.stack is not None for part in parts):
                rows = rows_of(sets)
            else:
                rows = jax.tree.map(lambda *leaves: xp.stack(leaves), *map(rows_of, sets))
            return Batch(rows, batching.of_fits(traced, sets), sets.astype(np.int32), lengths[sets])

        sets = np.flatnonzero(capacities == capacity)
        return batching.group_of_fits(static, sets, load, capacity, batch_size)

    with progress_bar(progress, "fits", n_sets) as tick:
        groups = map(group_of, np.unique(capacities).tolist())
        result, outliers = batching.run_groups(groups, tick, threaded=static.mesh is None)

    fitted = result.status < Status.INVALID_INPUT
    if len(with_strays := np.flatnonzero(outliers.exceeded.any(-1) & fitted)):
        index, more = with_strays[0], len(with_strays) - 1
        where = f" of set {index}" + f" (and perhaps of {more} more)" * (more > 0)
        training, *held_out = (part[index] for part in parts)
        report_outliers([training], origins[index], take(outliers, index), held_out, where)
    warn_unless_converged(result.status)
    return put_home(result).labelled(first)


class _Sets:
    """Data sets with the same columns, stacked or listed."""

    def __init__(
        self, xs: Any, ys: Any, weights: Any, schema: Schema | None, held_out: bool = False
    ) -> None:
        self.stack: Data | None = None
        self.listed: list[Data] = []
        given = [each for each in (xs, ys, weights) if each is not None]
        if any(isinstance(each, list | tuple) for each in given):
            if len({len(each) for each in given}) > 1:
                raise ValueError(
                    "xs, ys and weights must have the same number of sets; "
                    f"got {[len(each) for each in given]}."
                )
            for index, (x, y, *counts) in enumerate(zip(*given)):
                try:
                    self.listed.append(
                        read(x, y, counts[0] if counts else None, schema, held_out=held_out)
                    )
                except ValueError as error:
                    raise ValueError(f"In set {index}: {error}") from None
                require_alike(f"set {index}", self.listed[-1], self.listed[0])
        else:
            self.stack = read(xs, ys, weights, schema, stacked=True, held_out=held_out)
        if len(self) == 0:
            raise ValueError("xs and ys hold no data sets.")

    @property
    def layout(self) -> Data:
        return self.stack or max(self.listed, key=lambda data: data.dtype.itemsize)

    def __len__(self) -> int:
        return len(self.listed) if self.stack is None else len(self.stack.x)

    def __getitem__(self, index: Any) -> Data:
        if self.stack is None:
            return self.listed[index]
        return self.stack.map(lambda array: array[index])._replace(
            link=take(self.stack.link, index)
        )

    @property
    def each(self) -> list[Data]:
        """The listed sets, or the stack."""
        return self.listed or [self.layout]

    @property
    def lengths(self) -> np.ndarray:
        return np.broadcast_to([data.n_rows for data in self.each], len(self))

    def origins(self) -> np.ndarray:
        origins = [choose_origin(data) for data in self.each]
        return np.reshape(origins, (len(self), -1)).astype(self.layout.dtype)


def _make_latent(parts: Sequence[_Sets], options: Options) -> Link | None:
    """Give each set the latent y that it would have alone. Returns their stacked links."""
    if all(part.stack is not None for part in parts):
        stacks = with_support([part.layout for part in parts], options, strict=False)
        for part, latent in zip(parts, stacks):
            part.stack = latent
        return stacks[0].link
    is_coarse = has_intervals(data for part in parts for data in part.each)
    if read_support(options) is None and not is_coarse:
        return None
    sets = [[part[index] for part in parts] for index in range(len(parts[0]))]
    init: Any = options.get("init")
    is_each_own = getattr(init, "batch_shape", ()) == (len(sets),)
    links = [
        choose_link(pieces, options | {"init": take(init, index) if is_each_own else init})
        for index, pieces in enumerate(sets)
    ]
    censors = any(link and link.censors for link in links)
    links = [link and dataclasses.replace(link, censors=censors) for link in links]
    spans = [usual_span(own[0], link) if is_coarse else None for own, link in zip(sets, links)]
    for number, part in enumerate(parts):
        part.stack = None
        part.listed = [
            in_latent(pieces[number], link, span, strict=False)
            for pieces, link, span in zip(sets, links, spans)
        ]
    return cast(stack(links), parts[0].layout.dtype)


def _in_one_program(
    static: StaticOptions, traced: TracedOptions, parts: Sequence[_Sets], batch_size: int | None
) -> FitResult:
    """Fit sets that are traced, or spread over devices, without the host seeing them."""
    stacks, n_sets = [part.stack for part in parts if part.stack is not None], len(parts[0])
    if len(stacks) < len(parts):
        raise ValueError("Under jit, or on a mesh, xs and ys must be stacked arrays, not lists.")
    if n_sets % static.n_devices:
        raise ValueError(
            f"{n_sets} sets do not divide among the {static.n_devices} devices of mesh."
        )
    n_rows = sum(each.n_rows for each in stacks)
    rows = pack(stacks, traced.origin, n_rows, len(stacks))
    if static.mesh is not None:
        rows = laid_out(rows, static.mesh, static.mesh.axis_names)
    batch = Batch(rows, traced, np.arange(n_sets, dtype=np.int32), None)
    width = batching.choose_width(static, n_sets, n_rows, batch_size)
    return batching.solve_batch(static, width, batch).result
