"""The classes that plug-ins derive from. A constructor's keyword arguments are the scenario's parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from umbel.arrays import Array
from umbel.strategies.plan import Plan, Task
from umbel.strategies.snapshot import Job, Snapshot
from umbel.strategies.work import Allocation, Work


@dataclass(frozen=True)
class Outcome:
    """How one task went. Unless `status` is "ok", the losses are NaN and the signature is empty."""

    job: str
    device: int
    status: str
    samples: int
    time_s: float
    energy_j: float
    loss: float
    """Mean training loss."""
    loss_drop: float
    """Mean loss of the first quarter of the batches, less that of the last quarter."""
    loss_rms: float
    """Root of the moving average of squared per-sample losses in the first pass, as Oort defines it."""
    signature: Array
    """The update of the model's last parameter tensor (a classifier's bias), cut to 1,024 entries."""


@dataclass(frozen=True)
class Feedback:
    round: int
    time_s: float
    """How long the round took."""
    outcomes: tuple[Outcome, ...]


class Strategy(ABC):
    """Decides who trains which job. One instance serves a whole run."""

    asynchronous: ClassVar[bool] = False
    """If true, each job has its own clock: `plan` is called for one job, whenever its last round has ended."""
    blind: ClassVar[bool] = False
    """Promise that plans ignore the radio, the devices' limits and all feedback. Comparisons then train only once."""

    @abstractmethod
    def plan(self, snapshot: Snapshot) -> Plan:
        """Return the next round's plan."""

    def observe(self, feedback: Feedback) -> None:  # noqa: B027
        """Learn how a round went. Called after its updates are aggregated."""


class Selector(Strategy):
    """A strategy that serves one job at a time. Jobs choose among the free devices, in an order that rotates."""

    @abstractmethod
    def choose(self, snapshot: Snapshot, job: Job, free: Array) -> Iterable[int | Task]:
        """Return at most `job.budget` of the `free` devices, of which there is at least one."""

    def plan(self, snapshot: Snapshot) -> Plan:
        tasks: list[Task] = []
        first = (snapshot.round - 1) % len(snapshot.jobs)
        for job in snapshot.jobs[first:] + snapshot.jobs[:first]:
            free = np.setdiff1d(snapshot.candidates(job), [task.device for task in tasks], assume_unique=True)
            if len(free) and job.budget:
                tasks += [c if isinstance(c, Task) else Task(job, c) for c in self.choose(snapshot, job, free)]
        return Plan(tasks)


class Allocator(ABC):
    """Fills in the frequencies, powers and blocks of a plan."""

    @abstractmethod
    def allocate(self, work: Work) -> Allocation:
        """Return a setting within the limits of `work`. It may also be called to cost a plan that is never run."""
