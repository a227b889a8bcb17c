"""Where devices are. Positions are complex numbers x + iy, in metres from the base station."""

import numpy as np

from umbel.arrays import Array


def scatter(count: int, radius_m: float, rng: np.random.Generator) -> Array:
    """Return positions drawn uniformly over the cell's area."""
    area, turn = rng.random((count, 2)).T
    return radius_m * np.sqrt(area) * np.exp(2j * np.pi * turn)


def travel(start_m: Array, heading: Array, distance_m: Array, radius_m: float) -> Array:
    """Return where a device is after `distance_m` on a straight path that reflects at the cell's edge.

    Every chord of such a path has the same length, and is the one before turned about the centre by
    2·acos(b/R), b being its distance from the centre. The spread of devices over the cell stays uniform.
    """
    local = start_m / heading
    offset_m = local.imag
    half_m = np.sqrt(np.maximum(radius_m**2 - offset_m**2, 1e-12))
    bounces, along_m = np.divmod(local.real + half_m + distance_m, 2 * half_m)
    turn = np.exp(2j * bounces * np.arctan2(half_m, -offset_m))
    return np.where(distance_m > 0, (along_m - half_m + 1j * offset_m) * heading * turn, start_m)
