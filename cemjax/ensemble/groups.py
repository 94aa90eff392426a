"""Which rows to hold out together, when the user has named no groups."""

import numpy as np

MANY_VALUES, COMMON_SHARE = 20, 0.05


def equal_inputs(x: np.ndarray) -> np.ndarray:
    """The number of each row's group, where rows with equal (N, Dx) inputs may be one subject's.

    Equal inputs are no sign of that if every column has few values, as categories do, nor at a
    point that is common. New rows will have those very inputs, so a fold must not take them all.
    """
    own = np.arange(len(x))
    if all(len(np.unique(column)) < MANY_VALUES for column in x.T):
        return own
    rows = np.ascontiguousarray(x + 0.0).view(f"V{x.itemsize * x.shape[1]}").ravel()
    _, first, which, sizes = np.unique(rows, True, True, True)
    is_common = sizes[which] > COMMON_SHARE * len(x)
    return np.unique(np.where(is_common, own, first[which]), return_inverse=True)[1]
