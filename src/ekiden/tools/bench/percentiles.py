"""The percentiles that every report gives."""

import numpy as np
from numpy.typing import ArrayLike

PERCENTILES = (50, 90, 99)


def percentiles(values: ArrayLike, counts: ArrayLike = 1) -> list[float]:
    """As `np.percentile` of the values, each repeated `counts` times. A long trace has too many gaps to list them."""
    order = np.argsort(values)
    repeats = np.broadcast_to(counts, order.shape)[order]
    lasts = np.cumsum(repeats) - 1
    places = np.column_stack([lasts - repeats + 1, lasts]).ravel()
    found = np.interp(np.multiply(PERCENTILES, lasts[-1]) / 100, places, np.repeat(np.asarray(values)[order], 2))
    return list(map(float, found))
