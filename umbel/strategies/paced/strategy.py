from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from umbel.strategies import Feedback, Job, Plan, Snapshot, Strategy, Task
from umbel.strategies.allocators.optimal import Optimal
from umbel.strategies.paced.choice import Demand, choose
from umbel.strategies.paced.horizon import Options, look_ahead, worth
from umbel.strategies.paced.record import Record

LANES = 5.6
"""A second is priced at what this many typical devices per heavy job would save by taking it."""
FEWEST_DEVICES = 2
SLACKS = 1.03 * 1.12 ** np.arange(40)


@dataclass
class Paced(Strategy):
    """Sets the devices, work and deadline of every round, so that all jobs end together at least cost."""

    thrift: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    """Higher saves energy and takes longer."""
    balance: bool = True
    foresight: bool = True
    fewer_devices: bool = True

    def __post_init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.price_w = 0.0
        self.slack_place = 1

    def plan(self, snapshot: Snapshot) -> Plan:
        snapshot = replace(snapshot, jobs=tuple(j for j in snapshot.jobs if j.budget and len(snapshot.candidates(j))))
        jobs, options, remaining, limits = snapshot.jobs, [], [], []
        for job in jobs:
            record, able = (
                self.records.setdefault(job.name, Record(np.zeros(len(snapshot.fleet)))),
                snapshot.candidates(job),
            )
            ordinary, fewest = _ordinary_round(job), FEWEST_DEVICES if self.fewer_devices else job.budget
            options.append(Options.of(snapshot, job, able, record.care(job, ordinary), fewest))
            remaining.append(record.remaining(job, ordinary) if self.foresight else record.progress[-1] + 3 * ordinary)
            limits.append(job.rounds_left * remaining[-1] / max(1.5 * remaining[-1], 1.2 * record.progress[-1]))
        self.price_w = self.price_w or self._price_w(snapshot, options, remaining, limits)
        round_s, ways = look_ahead(options, remaining, limits, self.price_w)

        demands = [self._demand(option, way, round_s) for option, way in zip(options, ways, strict=True)]
        loads = [
            option.cycles[way] / demand.compute_s for option, way, demand in zip(options, ways, demands, strict=True)
        ]
        tasks: list[Task] = []
        for place in np.argsort(loads, kind="stable")[::-1]:  # The job that needs the fastest devices chooses first.
            job, demand, record = jobs[place], demands[place], self.records[jobs[place].name]
            free = np.setdiff1d(snapshot.candidates(job), [task.device for task in tasks], assume_unique=True)
            if len(free):
                devices, samples = choose(snapshot, job, free, demand, record, self.balance)
                tasks += [Task(job, *task) for task in zip(devices.tolist(), samples.tolist(), strict=True)]
                record.planned = float(worth(max(samples.mean() / demand.batch, 1), demand.batch, len(devices)))
        return Plan(tasks, slack=self._slack(snapshot, tasks))

    def observe(self, feedback: Feedback) -> None:
        for name in {outcome.job for outcome in feedback.outcomes}:
            self.records[name].learn([outcome for outcome in feedback.outcomes if outcome.job == name])

    def _price_w(
        self, snapshot: Snapshot, options: list[Options], remaining: list[float], limits: list[float]
    ) -> float:
        """Return what a second is worth. A device at frequency f saves 2·γ·f³ joules per second added to its task.

        Haste buys less where uploads fill the round, so that part is scaled by the share of time spent computing.
        """
        fleet = snapshot.fleet
        cpu_w, radio_w = (
            2 * np.median(fleet.capacitance) * np.median(fleet.max_cpu_hz) ** 3,
            np.median(fleet.max_power_w),
        )
        loads = np.array([option.cycles[0] * left for option, left in zip(options, remaining, strict=True)])
        lanes, heaviest = LANES * ((loads / loads.max()) ** 2).sum(), int(loads.argmax())
        round_s, ways = look_ahead(options, remaining, limits, lanes * (cpu_w + radio_w))
        computing = self._demand(options[heaviest], ways[heaviest], round_s).compute_s / round_s
        return float(lanes * (cpu_w * computing + radio_w) / self.thrift)

    def _demand(self, option: Options, way: int, round_s: float) -> Demand:
        compute_s = round_s - option.fixed_s - option.upload_s[way]
        compute_j = option.energy_j(np.array([round_s]))[0, way] - option.upload_j[way]
        count, steps, batch = (int(column[way]) for column in (option.count, option.steps, option.batch))
        return Demand(
            count,
            steps,
            batch,
            compute_s,
            round_s,
            option.capacitance,
            compute_j / (compute_j + self.price_w * round_s),
        )

    def _slack(self, snapshot: Snapshot, tasks: list[Task]) -> float:
        """Walk from the last round's slack to the one of least priced cost, which is convex in the deadline."""
        work, costs = snapshot.work(Plan(tasks)), {}

        def priced_j(place: int) -> float:
            if place not in costs:
                cost = work.cost(Optimal(float(SLACKS[place])).allocate(work))
                costs[place] = cost.energy_j + self.price_w * cost.time_s
            return costs[place]

        for step in (-1, 1):
            while 0 <= (place := self.slack_place + step) < len(SLACKS) and priced_j(place) < priced_j(
                self.slack_place
            ):
                self.slack_place = place
        return float(SLACKS[self.slack_place])


def _ordinary_round(job: Job) -> float:
    """Return the progress of a round as the scenario describes it, which sets the scale before anything is known."""
    held = float(np.median(job.samples[job.samples > 0]))
    batch = min(job.batch_size or held, held)
    return float(worth(job.local_epochs * held / batch, batch, job.budget))
