"""The first fit in a new process, with no compilation cache."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.peers import installed
from benchmarks.records import Row
from benchmarks.settings import Settings
from benchmarks.timing import in_new_process

SCRIPT = """
import time
import numpy as np
from benchmarks.synthetic import SMALL
{imports}
x, y = SMALL.draw()
rows, size = np.hstack([x, y]), SMALL.n_components
start = time.perf_counter()
np.asarray({fit})
print(time.perf_counter() - start)
"""
SCRIPTS = {
    "cemjax": ("import cemjax", "cemjax.fit(0, x, y, size).log_likelihood"),
    "gmmx": (
        "import gmmx, sklearn.cluster, sklearn.utils",  # gmmx would import these as it fits
        "gmmx.GaussianMixtureSKLearn(size, random_state=0).fit(rows).means_",
    ),
    "sklearn": (
        "from sklearn.mixture import GaussianMixture",
        "GaussianMixture(size, random_state=0).fit(rows).means_",
    ),
}


def run(settings: Settings) -> Iterator[Row]:
    fits, scripts = defaultdict(list), defaultdict(list)
    for _ in range(settings.repeats):
        for name, (imports, fit) in SCRIPTS.items():
            if name == "cemjax" or (installed(name) and installed("sklearn")):
                whole, first = in_new_process(SCRIPT.format(imports=imports, fit=fit))
                scripts[name].append(whole)
                fits[name].append(first)
    for label, times in ("First fit", fits), ("Whole script", scripts):
        medians = {name: statistics.median(each) for name, each in times.items()}
        ratios = {name: each / medians["cemjax"] for name, each in medians.items()}
        cells: dict[str, object] = {f"{name} (s)": medians.get(name) for name in SCRIPTS}
        cells["Speed-up over gmmx"] = ratios.get("gmmx")
        cells["Speed-up over sklearn"] = ratios.get("sklearn")
        yield Row("New process", label, cells, dict(times))
