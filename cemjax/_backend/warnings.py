"""The library's warnings."""

import sys
import warnings


class ConvergenceWarning(UserWarning):
    """A fit ended without converging."""


class StrayRowWarning(UserWarning):
    """A few rows lie far from all others. They were fitted too, and may be errors."""


class UnseenValueWarning(UserWarning):
    """A table holds a level or a gap that training never saw. A typical value stood in for it."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn, pointing at the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == "cemjax":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
