"""What a model remembers of the columns that it was fitted to."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_INPUTS = 1024


class Flat(NamedTuple):
    """Whether x and y came without a column axis."""

    x: bool = False
    y: bool = False


class Names(NamedTuple):
    """The column names of x and y, where they had any."""

    x: tuple[str, ...] | None = None
    y: tuple[str, ...] | None = None


class InputColumns(NamedTuple):
    """The positions of the inputs that each part reads; `None` for all.

    Attributes:
        indicators: those that stand for a level or a gap, which gates never multiply.
    """

    experts: tuple[int, ...] | None = None
    gates: tuple[int, ...] | None = None
    indicators: tuple[int, ...] = ()

    def among(self, n_inputs: int) -> tuple[np.ndarray, np.ndarray]:
        """Those of the experts and of the gates, in order, but with indicators last."""
        is_last = set(self.indicators).__contains__
        chosen = (range(n_inputs) if own is None else own for own in self[:2])
        experts, gates = (np.array(sorted(own, key=is_last), int) for own in chosen)
        return experts, gates


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def labels(symbol: str, width: int, names: Sequence[str] | None) -> list[str]:
    """What to call each column in reports, plots and warnings."""
    if names:
        return list(map(printable, names))
    return [symbol] if width == 1 else [f"{symbol}[{index}]" for index in range(width)]


def find_column(argument: str, label: Any, width: int, names: Sequence[str] | None) -> int:
    """The position of the column that `label` names or counts."""
    if isinstance(label, str) and names and label in names:
        return names.index(label)
    is_position = np.ndim(label) == 0 and np.asarray(label).dtype.kind in "iu"
    if is_position and -width <= label < width:
        return operator.index(label) % width
    choices = f"0 to {width - 1}" + (f", or {list(names)}" if names else "")
    raise ValueError(f"{argument} refers to column {label!r}, but the columns are {choices}.")


def find_columns(
    argument: str, chosen: Any, width: int, names: Sequence[str] | None
) -> tuple[int, ...]:
    """Likewise for one label or several, each of another column."""
    chosen = [chosen] if isinstance(chosen, str) or not np.iterable(chosen) else chosen
    found = tuple(find_column(argument, label, width, names) for label in chosen)
    if len(set(found)) < len(found):
        raise ValueError(f"{argument} refers to a column more than once.")
    return found
