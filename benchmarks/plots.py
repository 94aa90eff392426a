"""A picture for some suites: one column of their tables."""

from pathlib import Path

from benchmarks.records import Record

PLOTS = {
    "passes": ("Speed-up over gmmx", "A pass of fit against an EM iteration of gmmx"),
    "convergence": ("Speed-up", "Time to reach the same likelihood"),
    "queries": ("Speed-up", "Queries on the same mixture"),
}
"""By suite: the heading of a column of ratios, and a caption."""


def draw(suite: str, record: Record, path: Path) -> str | None:
    """Save the suite's plot and return its caption, if it has one."""
    heading, caption = PLOTS.get(suite, ("", ""))
    rows = [row for row in record.rows if row.cells.get(heading) is not None]
    if not rows:
        return None
    from matplotlib.figure import Figure

    values, places = [row.cells[heading] for row in rows], range(len(rows))
    figure = Figure((7.5, 1.3 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(places, [(value or 1) - 1 for value in values], 0.6, left=1)
    axes.bar_label(
        bars, [f"{value:,.1f}x" if value else "not reached" for value in values], padding=4
    )
    axes.set_yticks(places, [row.label for row in rows])
    axes.set(xscale="log", xlabel=heading, title=caption)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return caption
