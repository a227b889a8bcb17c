"""Wall time and memory of whole commands: python benchmarks/commands.py --data-dir DIR [PART ...]"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

import umbel
from umbel.machine import cores

COMPUTE_BOUND = Path(__file__).parent.resolve() / "scenarios" / "compute-bound.toml"
BANDWIDTHS_HZ = [1e6 * 1.5**step for step in range(10)]


def command(*words: object, look: Callable[[psutil.Popen], None] | None = None, cpus: int | None = None) -> float:
    """Run a command, calling `look` twice a second, and return its wall time."""
    began_s, pinned = time.perf_counter(), ["taskset", "--cpu-list", f"0-{cpus - 1}"] if cpus else []
    process = psutil.Popen(
        [*pinned, sys.executable, "-m", "umbel", *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while look and process.poll() is None:
        look(process)
        time.sleep(0.5)
    if process.wait():
        sys.exit(f"failed: umbel {words}")
    return time.perf_counter() - began_s


def memory_gb(process: psutil.Popen) -> float:
    """Return the memory of a process and its descendants, counting shared pages once."""
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_full_info().pss
    return total / 1e9


def with_peak(label: str, *words: object) -> None:
    seen = []
    wall_s = command(*words, look=lambda process: seen.append(memory_gb(process)))
    print(f"{label}: {wall_s:.0f} s, at most {max(seen):.1f} GB")


def small(data: Path) -> None:
    print(f"--help: {command('--help'):.2f} s; list: {command('list'):.1f} s; check: {command('check'):.1f} s")
    print(f"check compute-bound: {command('check', COMPUTE_BOUND, '--data-dir', data):.1f} s")
    for engine in ("flower", "direct"):
        print(f"run, {engine}: {command('run', '--engine', engine, '--out', engine):.1f} s")
    print(f"report: {command('report', 'direct'):.1f} s")
    print(f"reprice: {command('reprice', 'direct', '--out', 'repriced', '--set', 'radio.access=fdma'):.1f} s")


def parallel(data: Path) -> None:
    seeds = 4
    for strategies in (["random"], ["random", "matching-ja", "paced"]):
        words = [COMPUTE_BOUND, *(f"--strategy={name}" for name in strategies), "--seeds", seeds, "--data-dir", data]
        runs = len(strategies) * seeds
        one_s, all_s = (
            command("compare", *words, "--no-report", "--out", f"runs{runs}-{n}", cpus=n) for n in (1, cores())
        )
        print(f"compare, {runs} runs: {one_s:.0f} s on one core, {all_s:.0f} s on {cores()} ({one_s / all_s:.2f}×)")


def sweep(data: Path) -> None:
    words = [COMPUTE_BOUND, "--strategy", "random", "--data-dir", data, "--no-report"]
    swept_s = command(
        "compare", *words, "--seeds", 1, "--set", f"radio.bandwidth_hz={str(BANDWIDTHS_HZ)[1:-1]}", "--out", "swept"
    )
    full_s = 0.0
    for number, width_hz in enumerate(BANDWIDTHS_HZ):
        full_s += command(
            "run", *words, "--engine", "direct", "--set", f"radio.bandwidth_hz={width_hz}", "--out", f"full{number}"
        )
    ledgers = [
        {file.read_bytes() for file in Path().glob(pattern)} for pattern in ("swept/*/*/tasks.csv", "full*/tasks.csv")
    ]
    print(
        f"ten bandwidths: {swept_s:.1f} s swept, {full_s:.0f} s as ten runs; same ledgers: {ledgers[0] == ledgers[1]}"
    )


def scale(data: Path) -> None:
    jobs = [{"name": f"job{n}", "dataset": "mnist", "model": "mlp", "target_accuracy": 1.0} for n in range(10)]
    training = {"max_devices": 25, "test_samples": 2000}
    Path("large.toml").write_text(
        tomli_w.dumps({"max_rounds": 10, "devices": {"count": 10_000}, "training": training, "jobs": jobs})
    )
    with_peak("10,000 devices, 10 jobs, 10 rounds", "run", "large.toml", "--data-dir", data, "--out", "large")
    result = umbel.load("large")
    planning_ms, accuracy = 1e3 * result.rounds["plan_wall_s"].mean(), result.jobs["job0"]["accuracy"]
    print(f"  planning {planning_ms:.0f} ms a round, accuracy {accuracy:.2f}")
    check_s, report_s = command("check", "large.toml", "--data-dir", data), command("report", "large")
    print(f"  check: {check_s:.1f} s; report: {report_s:.1f} s")


def long_run(data: Path) -> None:
    job = {"name": "a", "dataset": "mnist-5k", "model": "mlp", "target_accuracy": 1.0}
    Path("long.toml").write_text(tomli_w.dumps({"max_rounds": 510, "strategy": "matching-ja", "jobs": [job]}))
    ledger, seen = Path("long/rounds.csv"), {}

    def look(process: psutil.Popen) -> None:
        if ledger.exists() and (rounds := ledger.read_text().count("\n")) <= 505:
            seen[rounds] = memory_gb(process)

    command("run", "long.toml", "--out", "long", "--no-report", look=look)
    nearest = (min(seen, key=lambda rounds, wanted=wanted: abs(rounds - wanted)) for wanted in (50, 250, 500))
    print("memory by round:", ", ".join(f"{seen[rounds]:.3f} GB at {rounds}" for rounds in nearest))


def paper1(data: Path) -> None:
    subset = ["--set", "max_rounds=2", "--set", "training.train_samples=960", "--set", "training.test_samples=200"]
    with_peak(
        "paper1, 2 rounds",
        "run",
        "paper1",
        *subset,
        "--set",
        "training.local_epochs=1",
        "--data-dir",
        data,
        "--out",
        "paper1",
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, parallel, sweep, scale, long_run, paper1)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=lambda text: Path(text).resolve(), default="data")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in arguments.parts:
            parts[part](arguments.data_dir)
            sys.stdout.flush()
