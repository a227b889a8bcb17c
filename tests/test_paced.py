from dataclasses import replace

import numpy as np

from umbel.strategies import Outcome
from umbel.strategies.allocators.optimal import Optimal
from umbel.strategies.paced import Paced
from umbel.strategies.paced.choice import Demand, choose
from umbel.strategies.paced.record import Record
from umbel.strategies.testing import make_snapshot


def test_thrift_trades_time_for_energy():
    snapshot, per_sample = make_snapshot(bandwidth_hz=2e7), []
    for thrift in (0.2, 2.0, 20.0):
        plan = Paced(thrift=thrift).plan(snapshot)
        cost, samples = snapshot.cost(plan, Optimal()), sum(task.samples for task in plan.tasks)
        per_sample.append((cost.time_s / samples, cost.energy_j / samples))
    times_s, energies_j = zip(*per_sample, strict=True)
    assert list(times_s) == sorted(times_s) and list(energies_j) == sorted(energies_j, reverse=True)


def test_a_narrow_band_gets_more_work_per_upload():
    wide, narrow = (Paced().plan(make_snapshot(bandwidth_hz=width_hz)).tasks for width_hz in (5e7, 5e5))
    assert np.mean([task.samples for task in narrow]) > 2 * np.mean([task.samples for task in wide])


def test_devices_are_chosen_so_that_their_pulls_cancel():
    snapshot = make_snapshot(devices=12, jobs=1, fleet={"max_cpu_hz": 4e9})
    job, record, rng = (
        replace(snapshot.jobs[0], samples=np.full(12, 500)),
        Record(np.zeros(12)),
        np.random.default_rng(0),
    )
    for _ in range(30):  # Device d holds only the class d mod 3.
        devices = rng.permutation(12)[:4].tolist()
        record.learn([Outcome("job0", d, "ok", 0, 1, 1, 1, 0, 1, np.eye(3)[d % 3] - 1 / 3) for d in devices])
    for _ in range(10):
        devices, _ = choose(snapshot, job, np.arange(12), Demand(3, 4, 32, 50.0, 100.0, 1e-28, 0.0), record, True)
        assert sorted(devices % 3) == [0, 1, 2]


def test_it_beats_paper_one_on_the_default_scenario(run):
    ours, theirs = (run(scenario="digits", strategy=name) for name in ("paced+optimal", "matching-ja+alternating"))
    assert ours.reached and theirs.reached
    assert ours.time_s < theirs.time_s / 1.5 and ours.energy_j < theirs.energy_j / 3
