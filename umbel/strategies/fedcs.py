"""FedCS (Nishio and Yonetani, ICC 2019), with round times taken from the radio model."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from umbel.arrays import Array
from umbel.strategies import Job, Plan, Selector, Snapshot

DEADLINE_DRAWS = 25
CANDIDATES_PER_PLACE = (2, 4)


@dataclass
class FedCS(Selector):
    """FedCS: from random candidates, greedily fit as many devices as a deadline allows."""

    fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    deadline_s: Annotated[float, Field(gt=0)] | None = None

    def __post_init__(self) -> None:
        self.typical_s: dict[str, float] = {}

    def choose(self, snapshot: Snapshot, job: Job, free: Array) -> list[int]:
        if job.name not in self.typical_s:
            draws = (snapshot.rng.permutation(free)[: job.budget].tolist() for _ in range(DEADLINE_DRAWS))
            self.typical_s[job.name] = float(np.median([_round_s(snapshot, job, devices) for devices in draws]))
        fewest, most = (job.budget * factor for factor in CANDIDATES_PER_PLACE)
        drawn = snapshot.rng.permutation(free)[: max(round(self.fraction * len(snapshot.fleet)), fewest)]
        candidates = drawn[np.argsort(snapshot.solo(job).end_s[drawn], kind="stable")[:most]].tolist()
        chosen: list[int] = []
        while candidates and len(chosen) < job.budget:
            times_s = [_round_s(snapshot, job, [*chosen, device]) for device in candidates]
            if chosen and min(times_s) > (self.deadline_s or self.typical_s[job.name]):
                break
            chosen.append(candidates.pop(int(np.argmin(times_s))))
        return chosen


def _round_s(snapshot: Snapshot, job: Job, devices: list[int]) -> float:
    work = snapshot.work(Plan.of({job: devices}))
    return work.cost(work.flat_out()).time_s
