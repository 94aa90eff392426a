"""Naming rows that lie far out. Nothing can tell a code for a gap from a large claim."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from cemjax._backend import xp
from cemjax._backend.placement import is_opaque
from cemjax._backend.trees import readable
from cemjax._backend.warnings import StrayRowWarning, warn
from cemjax.data.checks import Data
from cemjax.preparation.outliers import OutlierLimits
from cemjax.tables.columns import labels
from cemjax.tables.schema import input_names

MOST_NAMED = 10


def report_outliers(
    pieces: Iterable[Data],
    origin: np.ndarray,
    limits: OutlierLimits,
    held_out: Sequence[Data] = (),
    where: str = "",
) -> None:
    """Warn if a few rows lie beyond `limits`, reading `pieces` only if some do."""
    found = _strays(pieces, origin, limits) if limits.exceeded.any() else {}
    found |= _strays(held_out, origin, limits)
    if listed := [f"{name} {value}" for name, value in found.items()]:
        warn(
            f"Some rows{where} lie far beyond all others: {', '.join(listed[:MOST_NAMED])}"
            f"{' and more' * (len(listed) > MOST_NAMED)}. Rows count from 0. They were kept, so if "
            "they are errors or codes for a missing value, remove them or give them weight 0.",
            StrayRowWarning,
        )


def _strays(pieces: Iterable[Data], origin: np.ndarray, limits: OutlierLimits) -> dict[str, str]:
    """The first far rows of each column that has few. More than a few are a mode of their own."""
    middle, n_rows = origin + limits.middle.astype(np.float64), 0
    counts, firsts = np.zeros(len(middle), int), [list[tuple[str, str]]() for _ in middle]
    for piece in (piece for piece in pieces if not is_opaque(piece.arrays)):
        columns = labels("x", piece.n_inputs, input_names(piece))
        columns += labels("y", piece.n_outputs, piece.names.y)
        n_rows, present = n_rows + int(readable(piece.present.sum())), piece.present
        for column, values in enumerate([*piece.x.T, *piece.y.T]):
            is_far = (abs(values - middle[column]) > limits.reach[column]) & present
            counts[column] += (count := int(readable(is_far.sum())))
            wanted = min(count, MOST_NAMED + 1 - len(firsts[column]))
            for row in _first(is_far, wanted) if wanted else ():
                number = piece.first_row + row if piece.numbers is None else piece.numbers[row]
                name = f"{'validation ' * piece.held_out}row {number}"
                value = piece.as_given(row)[column]
                firsts[column].append((name, f"({columns[column]} = {value:.6g})"))
        # Codes for a gap are commoner among inputs.
        most = [max(10, n_rows / 50)] * piece.n_inputs + [10] * piece.n_outputs
    few = itertools.compress(firsts, counts <= most) if n_rows else ()
    return dict(itertools.chain.from_iterable(few))


def _first(mask: Any, count: int) -> list[int]:
    """The positions of so many true entries. Only they leave the device."""
    found = jnp.flatnonzero(mask, size=count) if xp.on_device(mask) else np.flatnonzero(mask)
    return readable(found[:count]).tolist()
