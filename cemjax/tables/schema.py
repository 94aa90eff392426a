"""How the columns of a user's table become the inputs of a model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from cemjax.tables.columns import labels, printable


class Numbers(NamedTuple):
    """A column of numbers: one input, and if training rows had gaps, an indicator of them."""

    typical: float  # what fills a gap
    has_gaps: bool

    def labels(self, name: str) -> list[str]:
        return [name, f"{name} missing"][: 1 + self.has_gaps]


class Levels(NamedTuple):
    """A column of categories: an indicator for each level but the first.

    Levels are text, and `None` is a gap. A lone level keeps an input, which is always zero.
    """

    typical: str | None  # the commonest, which stands for any that training never saw
    levels: tuple[str | None, ...]

    def labels(self, name: str) -> list[str]:
        others = self.levels[1:]
        named = [f"{name} missing" if v is None else f"{name}={printable(v)}" for v in others]
        return named or [name]


class Schema(NamedTuple):
    """The coding of each of the user's columns. Their inputs follow one another in that order."""

    names: tuple[str, ...] | None
    codings: tuple[Numbers | Levels, ...]

    @property
    def _labels(self) -> list[list[str]]:
        names = labels("x", len(self.codings), self.names)
        return [coding.labels(name) for coding, name in zip(self.codings, names)]

    @property
    def labels(self) -> list[str]:
        """What to call each input."""
        return [label for own in self._labels for label in own]

    @property
    def sources(self) -> list[int]:
        """The column that each input comes from."""
        return [column for column, own in enumerate(self._labels) for _ in own]

    @property
    def indicators(self) -> tuple[int, ...]:
        """The inputs that stand for a level or a gap."""
        sources = self.sources
        return tuple(
            index
            for index, column in enumerate(sources)
            if isinstance(self.codings[column], Levels) or (index and sources[index - 1] == column)
        )

    def inputs_of(self, columns: Iterable[int]) -> tuple[int, ...]:
        chosen = set(columns)
        return tuple(index for index, column in enumerate(self.sources) if column in chosen)


def input_names(owner: Any) -> tuple[str, ...] | None:
    """The names of the inputs of some data or a model, if they have any."""
    return tuple(owner.schema.labels) if owner.schema and owner.schema.indicators else owner.names.x
