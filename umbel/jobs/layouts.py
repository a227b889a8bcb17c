"""Which axis of a job's inputs holds the channels."""

import numpy as np

from umbel.arrays import Array

CLEAR_JUMP = 3.0
"""An axis holds channels if its neighbours differ by this many deviations, and those on the other axis do not."""


def stored(x: Array, layout: str) -> Array:
    """Return the inputs as they are kept: images as N×H×W×C, single values as a column, and the rest as they are."""
    if x.ndim == 1 or (x.ndim == 3 and x.dtype == np.uint8 and layout in ("auto", "images")):
        return x[..., None]
    if x.ndim != 4 or layout == "channels-last":
        return x
    first = layout in ("channels-first", "ids") or (x.shape[1] < x.shape[3] and x.shape[3] > 4)
    return x.transpose(0, 2, 3, 1) if first else x


def channel_axis(x: Array, layout: str, for_image_model: bool) -> int | None:
    """Return the axis of stored inputs whose entries are standardised apart, or None if all are as one."""
    if x.ndim in (2, 4) or layout == "channels-last":
        return x.ndim - 1
    if layout == "channels-first":
        return 1
    if layout != "auto" or x.ndim != 3:
        return None
    jumps = _jump(x, 1), _jump(x, 2)
    if max(jumps) > CLEAR_JUMP * max(min(jumps), 1):
        return 1 + int(np.argmax(jumps))
    short, long = sorted(x.shape[1:])
    return 1 + x.shape[1:].index(short) if 2 * short <= long and not for_image_model else None


def _jump(x: Array, axis: int) -> float:
    """Return how far neighbours on `axis` differ at most, in mean or in spread. Steps of time differ little."""
    mean, deviation = (f(x, axis=(0, 3 - axis), dtype=float) for f in (np.mean, np.std))
    lower, upper = np.quantile(x[:: max(1, x.size // 10**6)], (0.25, 0.75), axis=(0, 3 - axis))
    varies = lower < upper  # Padding, and an image's nearly empty border, say nothing.
    mean, deviation = mean[varies], deviation[varies]
    low, high = np.minimum(deviation[1:], deviation[:-1]), np.maximum(deviation[1:], deviation[:-1])
    return float(np.maximum(np.abs(np.diff(mean)) / high, np.sqrt(high / low)).max(initial=0))
