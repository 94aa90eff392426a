"""What the command line asks of the suites."""

import dataclasses
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = ROOT / "benchmarks" / "results"

T = TypeVar("T")


class Skipped(Exception):
    """The rest of a suite cannot run here. The rows that it has already given are kept."""


@dataclasses.dataclass(frozen=True)
class Settings:
    quick: bool = False
    data: Path | None = None
    sets: tuple[str, ...] = ()
    splits: int | None = None
    peer_limit: float | None = None

    def choose(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def wants(self, name: str) -> bool:
        """Whether the data set `name` was asked for."""
        return not self.sets or name in self.sets

    @property
    def repeats(self) -> int:
        return self.choose(3, 1)

    @property
    def effort(self) -> float:
        """That of `fit_ensemble`."""
        return self.choose(1.0, 0.1)
