"""How uploads share a band: when each starts, and at what rate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from umbel.arrays import Array
from umbel.radio.cost import Quantity, noise_w_per_hz, shannon_bps
from umbel.scenario import Radio


@dataclass(frozen=True)
class Signals:
    """Uploads, one entry each. Times are on one clock."""

    band: Array
    gain: Array
    power_w: Array
    bits: Array
    interference_w: Array
    """From other cells, on the upload's resource block."""
    start_s: Array
    """When the task was granted."""
    ready_s: Array
    """When its computing ends."""
    turn_s: Array
    """When its computing would end at top frequency. TDMA serves in this order."""
    gone_s: Array
    """For an upload that is over, when it left the air; it only disturbs the others. Infinite otherwise."""


@dataclass(frozen=True)
class Link:
    """The uplink's fixed properties."""

    access: str
    overlap: str
    shared: bool
    bandwidth_hz: float
    noise_w_per_hz: float
    blocks: int
    """Resource blocks of the cell. 0 unless the access is OFDMA."""

    @classmethod
    def of(cls, radio: Radio) -> Self:
        blocks = radio.blocks if radio.access == "ofdma" else 0
        shared = radio.sharing == "shared" or blocks > 0
        return cls(
            radio.access, radio.overlap, shared, radio.bandwidth_hz, noise_w_per_hz(radio.noise_figure_db), blocks
        )

    def width_hz(self, sharers: Quantity = 1) -> Quantity:
        """Return the width that an upload gets among `sharers`: a block, an equal share, or the whole band."""
        return self.bandwidth_hz / (sharers if self.access == "fdma" else max(self.blocks, 1))

    def rate_bps(self, received_w: Quantity, interference_w: Quantity = 0.0, sharers: Quantity = 1) -> Array:
        """Return W·log₂(1 + p·h / (I + W·N₀)) over the upload's width W (Eq. 6; paper 2, Eq. 4)."""
        width_hz = self.width_hz(sharers)
        return shannon_bps(width_hz, received_w, interference_w + width_hz * self.noise_w_per_hz)

    def transmit(self, signals: Signals) -> tuple[Array, Array]:
        """Return how long each upload waits for the band once it is ready, and its mean rate."""
        wait_s, rate_bps = np.zeros(len(signals.band)), np.zeros(len(signals.band))
        for members in bands(signals.band, signals.turn_s if self.access == "tdma" else -signals.gain):
            band = Signals(**{name: column[members] for name, column in vars(signals).items()})
            if self.access == "noma" and self.overlap == "timeline":
                rate_bps[members] = self._timeline_bps(band)
            else:
                rate_bps[members] = self._worst_case_bps(band)
            if self.access == "tdma":
                wait_s[members] = _queue_s(band, rate_bps[members])
        return wait_s, rate_bps

    def _together_bps(self, band: Signals, present: Array) -> Array:
        """Return the rates while `present` share the band. NOMA decodes by falling gain, so the weaker interfere."""
        received_w = (band.power_w * band.gain)[present]
        interference_w = band.interference_w[present]
        if self.access == "noma":
            interference_w[:-1] += np.cumsum(received_w[:0:-1])[::-1]
        return self.rate_bps(received_w, interference_w, len(received_w))

    def _worst_case_bps(self, band: Signals) -> Array:
        """Give each upload the lowest rate that it would have among all tasks unfinished at any grant of its life."""
        rate_bps = np.full(len(band.gain), np.inf)
        for grant_s in set(band.start_s.tolist()):
            present = (band.start_s <= grant_s) & ((grant_s < band.gone_s) | (band.start_s == grant_s))
            rate_bps[present] = np.minimum(rate_bps[present], self._together_bps(band, present))
        return rate_bps

    def _timeline_bps(self, band: Signals) -> Array:
        """Step from one start or end of an upload to the next, with Eq. 6 over those on the air in between."""
        left_bits = np.where(np.isinf(band.gone_s), band.bits, np.inf)
        air_s = np.zeros(len(left_bits))
        marks_s = np.concatenate([band.ready_s, band.gone_s, [np.inf]])
        now_s = band.ready_s.min()
        while ((left_bits > 0) & np.isfinite(left_bits)).any():
            on_air = (band.ready_s <= now_s) & (now_s < band.gone_s) & (left_bits > 0)
            mark_s = marks_s[marks_s > now_s].min()
            rate_bps = self._together_bps(band, on_air)
            need_s = left_bits[on_air] / rate_bps
            step_s = min(mark_s - now_s, need_s.min(initial=np.inf))
            air_s[on_air] += step_s
            left_bits[on_air] = rate_bps * (need_s - step_s)
            now_s = mark_s if step_s == mark_s - now_s else now_s + step_s
        return band.bits / np.where(air_s > 0, air_s, 1.0)


def bands(band: Array, key: Array) -> list[Array]:
    """Return the members of each band in rising order of `key`; ties keep their order."""
    order = np.lexsort((key, band))
    return np.split(order, np.flatnonzero(np.diff(band[order])) + 1)


def _queue_s(band: Signals, rate_bps: Array) -> Array:
    wait_s, free_s = [], -np.inf
    for ready_s, upload_s, gone_s in zip(band.ready_s, band.bits / rate_bps, band.gone_s, strict=True):
        begin_s = max(ready_s, free_s)
        wait_s.append(begin_s - ready_s)
        free_s = begin_s + upload_s if np.isinf(gone_s) else max(free_s, gone_s)
    return np.array(wait_s)
