"""Telling the user which rows a fit left out. `units` decides which they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cemjax.data import Data
from cemjax.status import StrayRowWarning, warn


def find_strays(data: Data, origin: np.ndarray, fences: Any) -> np.ndarray:
    """The numbers of the rows that lie beyond `fences.low` and `fences.high`."""
    low, high = (origin + np.asarray(fence, np.float64) for fence in (fences.low, fences.high))
    stray = np.zeros(data.n_rows, bool)
    for column, values in enumerate([*data.x.T, *data.y.T]):
        stray |= (values < low[column]) | (values > high[column])
    rows = np.flatnonzero(stray & data.present)
    return data.first_row + rows if data.numbers is None else np.sort(data.numbers[rows])


def warn_of_strays(rows: Sequence[int], where: str = "") -> None:
    listed = ", ".join(f"row {row}" for row in rows[:10])
    more = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
    warn(
        f"Left out of the fit{where}, for lying far beyond all others: {listed}{more} (counting "
        "from 0). If the values are right, transform their column, for instance by a logarithm.",
        StrayRowWarning,
    )
