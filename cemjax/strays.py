"""Telling the user which rows a fit left out. `fences` decides which they are."""

from collections.abc import Iterable

import numpy as np

from cemjax.data import Data
from cemjax.fences import Fences
from cemjax.status import StrayRowWarning, warn


def report_strays(
    pieces: Iterable[Data], origin: np.ndarray, fences: Fences, where: str = ""
) -> None:
    """Warn of any rows that were left out, reading `pieces` only if there are some."""
    if not fences.drops.any():
        return
    low, high = (origin + np.asarray(fence, np.float64) for fence in (fences.low, fences.high))
    found: dict[str, str] = {}
    for piece in (piece for piece in pieces if fences.drops[int(piece.held_out)]):
        columns = _column_labels(piece)
        for column, values in enumerate([*piece.x.T, *piece.y.T]):
            far = (values < low[column]) | (values > high[column])
            for row in np.flatnonzero(far & piece.present):
                number = piece.first_row + row if piece.numbers is None else piece.numbers[row]
                name = f"{'validation ' * piece.held_out}row {number}"
                found.setdefault(name, f"({columns[column]} = {values[row]:.6g})")
    labels = [f"{name} {value}" for name, value in found.items()]
    more = f" and {len(labels) - 10} more" * (len(labels) > 10)
    warn(
        f"Left out{where}, for lying far beyond all others: {', '.join(labels[:10])}{more}. "
        "Rows count from 0. If the values are right, transform the column, say by a logarithm.",
        StrayRowWarning,
    )


def _column_labels(data: Data) -> list[str]:
    x = data.names.x or [f"x[{index}]" for index in range(data.n_inputs)]
    return [*x, *(data.names.y or [f"y[{index}]" for index in range(data.n_outputs)])]
