"""Telling the user which rows a fit left out. `preparation.outliers` decides which they are."""

from collections.abc import Iterable

import numpy as np

from cemjax.data.checks import Data
from cemjax.fitting.status import StrayRowWarning, warn
from cemjax.model.columns import labels
from cemjax.preparation.outliers import OutlierLimits


def report_outliers(
    pieces: Iterable[Data], origin: np.ndarray, limits: OutlierLimits, where: str = ""
) -> None:
    """Warn of any rows that were left out, reading `pieces` only if there are some."""
    if not limits.drops.any():
        return
    low, high = (origin + np.asarray(limit, np.float64) for limit in (limits.low, limits.high))
    found: dict[str, str] = {}
    for piece in (piece for piece in pieces if limits.drops[int(piece.held_out)]):
        if piece.stays_on_device:
            return
        columns = labels("x", piece.n_inputs, piece.names.x)
        columns += labels("y", piece.n_outputs, piece.names.y)
        for column, values in enumerate([*piece.x.T, *piece.y.T]):
            far = (values < low[column]) | (values > high[column])
            for row in np.flatnonzero(far & piece.present):
                number = piece.first_row + row if piece.numbers is None else piece.numbers[row]
                name = f"{'validation ' * piece.held_out}row {number}"
                found.setdefault(name, f"({columns[column]} = {values[row]:.6g})")
    listed = [f"{name} {value}" for name, value in found.items()]
    more = f" and {len(listed) - 10} more" * (len(listed) > 10)
    warn(
        f"Left out{where}, for lying far beyond all others: {', '.join(listed[:10])}{more}. "
        "Rows count from 0. If the values are right, transform the column, say by a logarithm.",
        StrayRowWarning,
    )
