"""The rows that suites give, and the JSON file that holds a suite's rows."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self


@dataclasses.dataclass
class Row:
    """One line of the table named `table`.

    Attributes:
        cells: by heading: a number, text, or None if it was skipped.
        raw: the repeats behind the cells. They are stored, and not shown.
    """

    table: str
    label: str
    cells: dict[str, Any]
    raw: dict[str, Any] = dataclasses.field(default_factory=dict)


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or below is None else above / below


@dataclasses.dataclass
class Record:
    """One suite's results. `ending` says why it stopped short, if it did."""

    environment: dict[str, Any]
    rows: list[Row] = dataclasses.field(default_factory=list)
    ending: str = ""

    def add(self, row: Row) -> None:
        """Append `row`, or put it in the place of an earlier measurement of the same thing."""
        rows = {(each.table, each.label): each for each in [*self.rows, row]}
        self.rows = list(rows.values())

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(dataclasses.asdict(self), indent=1, default=lambda array: array.tolist())
        draft = path.with_suffix(".tmp")
        draft.write_text(text + "\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        return cls(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
