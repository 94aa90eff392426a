"""Each suite is a module whose `run(settings)` yields rows."""

SUITES = (
    "passes",
    "wide",
    "convergence",
    "cold",
    "queries",
    "batches",
    "scaling",
    "interfaces",
    "fits",
    "accuracy",
    "pretrained",
    "ablation",
    "ensemble_speed",
    "ensemble_size",
    "tables",
    "raw_tables",
    "soak",
    "abalone",
    "gpu",
)
