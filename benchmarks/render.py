"""From records to the Markdown between the markers in docs/benchmarks.md."""

import math
import re
from pathlib import Path
from typing import Any

from benchmarks import plots
from benchmarks.records import Record, Row

MARKED = re.compile(r"(<!-- begin (\w+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


def cell(value: Any) -> str:
    if value is None:
        return "skipped"
    if isinstance(value, str):
        return value
    if math.isfinite(value) and abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"


def table(title: str, rows: list[Row]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row.cells))
    lines = [[title, *headings], ["---", *["---:"] * len(headings)]]
    lines += [[row.label, *(cell(row.cells.get(each, "")) for each in headings)] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(record: Record) -> str:
    titles = dict.fromkeys(row.table for row in record.rows)
    parts = [table(title, [row for row in record.rows if row.table == title]) for title in titles]
    facts = record.environment
    footer = (
        f"{facts['hardware']}; jax {facts['versions']['jax']}; {facts['dtype']}; {facts['date']}"
    )
    if facts["quick"]:
        footer += "; quick mode, so these figures mean nothing"
    return "\n\n".join(filter(None, [*parts, record.ending, f"*{footer}.*"]))


def publish(results: Path, docs: Path) -> None:
    """Rewrite each suite's part of the page, and its plot, from the JSON in `results`."""

    def replace(match: re.Match[str]) -> str:
        begin, suite, end = match.groups()
        path = results / f"{suite}.json"
        if not path.exists():
            return f"{begin}Not measured.\n{end}"
        record, image = Record.load(path), f"images/benchmark_{suite}.png"
        text = markdown(record)
        if caption := plots.draw(suite, record, docs / image):
            text += f"\n\n![{caption}]({image})"
        return f"{begin}{text}\n{end}"

    page = docs / "benchmarks.md"
    page.write_text(MARKED.sub(replace, page.read_text("utf-8")), "utf-8")
