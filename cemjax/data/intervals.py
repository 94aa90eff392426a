"""Outputs that are only known to lie in an interval."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from cemjax._backend import xp
from cemjax.tables.arrays import Columns, require_names


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Interval:
    """In place of y, when fitting and in `log_prob`: y lies in [low, high].

    Equal ends are an exact value, an infinite end is censored, and (-inf, inf) is a missing output.
    Each end has the shape of y, or is one number. Indexing takes the same rows of both.

    Example:
        >>> import numpy as np, cemjax
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=2000)
        >>> y = 2 * x + rng.normal(size=2000)
        >>> seen = Interval(np.minimum(y, 1), np.where(y < 1, y, np.inf))
        >>> cemjax.fit(0, x, seen, 1).model.parameters().Gamma.round(1).item()
        2.0
    """

    low: Any
    high: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return max(np.shape(self.low), np.shape(self.high), key=len)

    def __len__(self) -> int:
        return len(self.high if _is_number(self.low) else self.low)

    def __getitem__(self, index: Any) -> Self:
        if isinstance(index, tuple) and index[1:] == (...,):  # as scikit-learn asks for rows
            index = index[0]

        def of(end: Any) -> Any:
            if _is_number(end):
                return end
            is_listed = isinstance(end, list | tuple) and not isinstance(index, int | slice)
            return (np.asarray(end) if is_listed else getattr(end, "iloc", end))[index]

        return type(self)(of(self.low), of(self.high))


def _is_number(end: Any) -> bool:
    return not isinstance(end, list | tuple) and np.ndim(end) == 0


def named_ends(argument: str, y: Any) -> dict[str, Any]:
    """`y`, or its two ends, by the names that messages give them."""
    is_interval = isinstance(y, Interval)
    return {f"{argument}.low": y.low, f"{argument}.high": y.high} if is_interval else {argument: y}


def read_ends(argument: str, y: Any, read: Callable[[str, Any], Columns]) -> tuple[Columns, Any]:
    """`y` by `read`, or its lower ends; and its upper ends in the same shape, if it has any."""
    if not isinstance(y, Interval):
        return read(argument, y), None
    ends = named_ends(argument, y)
    whole = [read(name, end) for name, end in ends.items() if np.ndim(end) or not y.shape]
    if whole[0].values.shape != whole[-1].values.shape:
        raise ValueError(
            f"{argument}.low and {argument}.high must have one shape, or be single numbers; got "
            f"{np.shape(y.low)} and {np.shape(y.high)}."
        )
    if sorted(whole[0].names or ()) == sorted(whole[-1].names or ()):
        require_names(f"{argument}.high", whole[-1].names, whole[0].names)
    values = iter(each.values for each in whole)
    low, high = (
        next(values) if np.ndim(end) or not y.shape else xp.zeros_like(whole[0].values) + end
        for end in ends.values()
    )
    dtype = np.result_type(low.dtype, high.dtype)
    return whole[0]._replace(argument=argument, values=low.astype(dtype)), high.astype(dtype)
