"""Tasks that have been granted: what they cost beside one another, and where they are cut short."""

import math
from dataclasses import dataclass, replace

import numpy as np

from umbel.radio.access import Link, Signals
from umbel.radio.cost import bill
from umbel.results.rows import TaskRow


@dataclass
class Grant:
    row: TaskRow
    """The task as it goes if nothing stops it."""
    band: int
    turn_s: float
    capacitance: float
    stop_s: float = math.inf
    stop_status: str = ""
    battery_j: float = math.inf
    rate_bps: float = 0.0

    def charge(self, rate_bps: float, wait_s: float = 0.0) -> None:
        row, self.rate_bps = self.row, rate_bps
        charges = bill(row.cycles, row.bits, self.capacitance, row.cpu_hz, row.power_w, rate_bps)
        row.compute_s, row.upload_s, row.compute_j, row.upload_j = map(float, charges)
        row.wait_s = wait_s

    def final(self) -> TaskRow:
        """Return the task as it goes: whole, or charged for the part done before a timeout, exit or flat battery."""
        row, stop_s, status = self.row, self.stop_s, self.stop_status
        if row.energy_j > self.battery_j:
            if row.compute_j >= self.battery_j:
                flat_s = row.start_s + row.download_s + row.compute_s * self.battery_j / row.compute_j
            else:
                flat_s = row.end_s - (row.energy_j - self.battery_j) / row.power_w
            stop_s, status = min((stop_s, status), (flat_s, "battery"))
        if stop_s >= row.end_s or not row.compute_s:  # A free probe takes no time, so nothing cuts it.
            return row
        cut, left_s = replace(row, status=status), max(stop_s - row.start_s, 0.0)
        for phase in ("download_s", "compute_s", "wait_s", "upload_s"):
            setattr(cut, phase, min(getattr(row, phase), left_s))
            left_s -= getattr(cut, phase)
        computed, sent = cut.compute_s / row.compute_s, cut.upload_s / row.upload_s
        cut.samples, cut.cycles, cut.compute_j = (
            int(row.samples * computed),
            row.cycles * computed,
            row.compute_j * computed,
        )
        cut.bits, cut.upload_j = int(row.bits * sent), row.upload_j * sent
        return cut


def price(link: Link, running: list[Grant], over: list[Grant]) -> None:
    """Set the cost of the `running` grants, beside one another and beside those that are `over`."""
    grants = running + over
    for grant in running:
        grant.row.compute_s = grant.row.cycles / grant.row.cpu_hz
    columns = ("gain", "power_w", "bits", "interference_w", "start_s", "ready_s")
    signals = Signals(
        **{name: np.array([getattr(grant.row, name) for grant in grants], dtype=float) for name in columns},
        band=np.array([grant.band for grant in grants]),
        turn_s=np.array([grant.turn_s for grant in grants]),
        gone_s=np.array([math.inf] * len(running) + [grant.final().end_s for grant in over]),
    )
    waits_s, rates_bps = link.transmit(signals)
    for grant, wait_s, rate_bps in zip(running, waits_s.tolist(), rates_bps.tolist(), strict=False):
        grant.charge(rate_bps, wait_s)
