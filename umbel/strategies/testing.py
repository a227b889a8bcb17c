"""The contract that every built-in plug-in passes. It needs no data and no training.

def test_contract():
    check_strategy(MyStrategy)
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from umbel.arrays import Array, frozen, stream
from umbel.radio.access import Link
from umbel.radio.cell import Cell
from umbel.radio.fleet import Fleet, Trace
from umbel.scenario import Scenario
from umbel.state import freeze, restore
from umbel.strategies import Allocator, Feedback, Job, Outcome, Probe, Snapshot, Strategy
from umbel.strategies.allocators.flat_out import FlatOut
from umbel.strategies.blind import Random
from umbel.strategies.snapshot import share_blocks

ROUNDS = 6


def make_snapshot(
    seed: int = 0, devices: int = 30, jobs: int = 3, budget: int = 8, fleet: dict[str, Any] | None = None, **radio: Any
) -> Snapshot:
    """Return the first snapshot of a made-up cell. `fleet` and `radio` take the keys of those scenario tables."""
    stand_in = {"name": "job", "dataset": "none", "model": "none", "target_accuracy": 1.0}
    scenario = Scenario.model_validate(
        {"seed": seed, "devices": {"count": devices, **(fleet or {})}, "radio": radio, "jobs": [stand_in]}
    )
    rng, link, pool = stream(seed, "contract"), Link.of(scenario.radio), Fleet.draw(scenario)
    channel = Cell(scenario.radio, pool, Trace(), seed).channel(0.0, 1)
    never = frozen(np.zeros(devices, dtype=int))
    views = tuple(
        Job(
            name=f"job{index}",
            index=index,
            max_devices=budget,
            budget=share,
            samples=frozen(rng.integers(20, 1500, devices)),
            local_epochs=int(rng.integers(1, 4)),
            batch_size=32,
            cycles_per_sample=frozen(np.full(devices, rng.uniform(5e5, 5e6))),
            bits=int(rng.integers(10**6, 4 * 10**6)),
            download_s=0.0,
            gaps=frozen(rng.uniform(0.3, 0.8, 1)),
            rounds_left=200,
            turns=never,
            last_round=never,
        )
        for index, share in enumerate(share_blocks([budget] * jobs, link.blocks, 1))
    )

    def probe(job: Job, asked: Array) -> Probe:
        return Probe(*stream(seed, "probe", job.name).uniform(0.1, 2, (2, devices))[:, asked])

    everyone, blocks = frozen(np.ones(devices, dtype=bool)), frozen(np.arange(link.blocks))
    radio_state = frozen(channel.gain), link, frozen(channel.interference_w), blocks
    return Snapshot(1, 0.0, views, pool, everyone, *radio_state, stream(seed, "strategy"), FlatOut(), probe)


def check_strategy(make: Callable[[], Strategy], allocator: Callable[[], Allocator] = FlatOut) -> None:
    """Raise unless plans are legal, repeat under the same seed, and stay the same after a checkpoint.

    The cells cover every access scheme, scarce and absent devices, devices without data, lost updates and ended jobs.
    """
    for case, (first, second) in enumerate(zip(_cells(), _cells(), strict=True)):
        plain, resumed = list(_play(make, allocator, first, False)), list(_play(make, allocator, second, True))
        if plain != resumed:
            raise AssertionError(
                f"cell {case}: a second run, restored from a checkpoint before each round, planned differently. "
                "Draw randomness from snapshot.rng, and keep state in attributes of the instance."
            )


def check_allocator(make: Callable[[], Allocator]) -> None:
    """Raise unless allocations keep to every limit, repeat, and stay the same after a checkpoint."""
    check_strategy(Random, make)


def _cells() -> Iterator[Snapshot]:
    sizes = itertools.cycle([(12, 3, 3), (5, 3, 4), (1, 1, 2)])
    for seed, (access, sharing) in enumerate(
        itertools.product(("noma", "fdma", "tdma", "ofdma"), ("per-job", "shared"))
    ):
        blocks = 2 if sharing == "shared" else 7
        radio: dict[str, Any] = {
            "access": access,
            "sharing": sharing,
            "blocks": blocks,
            "block_interference_w": [1e-14, 1e-12],
        }
        yield make_snapshot(seed, *next(sizes), fleet={"min_power_w": 0.01 * (seed % 2)}, **radio)


def _play(
    make: Callable[[], Strategy], allocate: Callable[[], Allocator], cell: Snapshot, resume: bool
) -> Iterator[Any]:
    strategy, allocator, rng = make(), allocate(), stream(len(cell.fleet), "play")
    spared = np.arange(len(cell.fleet)) == 0
    jobs = {
        j.name: replace(j, samples=frozen(j.samples * (spared | (rng.random(len(spared)) > 0.2)))) for j in cell.jobs
    }
    for round_ in range(1, ROUNDS + 1):
        if resume:
            saved, strategy, allocator = (freeze(strategy), freeze(allocator)), make(), allocate()
            restore(strategy, *saved[0])
            restore(allocator, *saved[1])
        live = list(jobs.values())[-1 if round_ == ROUNDS else 0 :]
        live = [live[round_ % len(live)]] if strategy.asynchronous else live
        shares = share_blocks([job.max_devices for job in live], cell.link.blocks, round_)
        snapshot = replace(
            cell,
            round=round_,
            jobs=tuple(replace(job, budget=share) for job, share in zip(live, shares, strict=True)),
            available=frozen(spared | (rng.random(len(spared)) > 0.2)),
            rng=stream(round_, "strategy"),
            _allocator=allocator,
        )
        plan = strategy.plan(snapshot)
        work, cost = snapshot.work(plan), snapshot.cost(plan)
        yield work.job.tolist(), work.device.tolist(), work.samples.tolist(), cost.end_s.tolist(), cost.energy_j
        outcomes = []
        for task, (index, device) in enumerate(zip(work.job.tolist(), work.device.tolist(), strict=True)):
            spent = int(work.samples[task]), cost.end_s[task], cost.compute_j[task] + cost.upload_j[task]
            loss, drop, signature = rng.uniform(0.1, 2), rng.uniform(-0.1, 1), rng.normal(size=10)
            lost = Outcome(f"job{index}", device, "dropout", *spent, np.nan, np.nan, np.nan, np.empty(0))
            done = Outcome(f"job{index}", device, "ok", *spent, loss, drop, loss, signature)
            outcomes.append(lost if rng.random() < 0.2 else done)
        strategy.observe(Feedback(round_, cost.time_s, tuple(outcomes)))
        for job in (job for job in live if job.index in work.job):
            trained = np.isin(np.arange(len(spared)), work.device[work.job == job.index])
            jobs[job.name] = replace(
                job,
                gaps=frozen(np.append(job.gaps, job.gap * rng.uniform(0.6, 1.1))),
                rounds_left=job.rounds_left - 1,
                turns=frozen(job.turns + trained),
                last_round=frozen(np.where(trained, job.rounds + 1, job.last_round)),
            )
