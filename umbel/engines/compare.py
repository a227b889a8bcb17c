"""`umbel compare`: strategies × seeds × swept keys."""

import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from umbel.client.messages import Setup
from umbel.engines.batch import Batch, Failures, run_batch
from umbel.engines.fingerprint import Fingerprints, digest
from umbel.engines.replay import LearningChangedError, replay
from umbel.engines.reprice import learning_of
from umbel.errors import InputError, about, portable, suggest
from umbel.inputs.fleet_file import load_fleet, load_trace
from umbel.inputs.scenario_file import DEFAULT, Source, gather, label, load_scenario
from umbel.machine import fitting_workers
from umbel.results.comparison import Comparison, Entry
from umbel.results.folder import check_unused, fresh_path, lock
from umbel.results.reading import load
from umbel.scenario import Scenario
from umbel.server.plugins import with_plugin_defaults
from umbel.strategies import registry

RUNS = "comparison-runs"
MAX_RUNS = 100_000


@dataclass(frozen=True)
class _Planned:
    entry: Entry
    scenario: Scenario
    learning: str | None
    """Equal for runs that must learn the same, whatever their radio."""


def compare(
    scenario: Source = DEFAULT,
    strategies: Sequence[str] = (),
    *,
    seeds: int | Iterable[int] = 3,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    baseline: str | None = None,
    data_dir: str | Path = "data",
    out: str | Path | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    report: bool = True,
    on_start: Callable[[list[Path]], None] | None = None,
) -> Comparison:
    """Run every strategy on every seed and every combination of the `sweep`'s values.

    The arguments are those of `umbel compare`. A number of `seeds` counts on from the scenario's own.
    A run that fails is listed with its error in the result's `entries`, and the others go on.
    """
    data = Path(data_dir).expanduser().resolve()
    strategies = list(dict.fromkeys(strategies)) or [load_scenario(scenario).strategy.name]
    if baseline and baseline not in strategies:
        raise InputError(f"the baseline {baseline!r} is not among the strategies. {suggest(baseline, strategies)}")
    planned = _plan(scenario, strategies, seeds, sweep or {}, Fingerprints(data))
    path = (
        Path(out).expanduser().resolve()
        if out
        else fresh_path(Path("runs").resolve(), f"compare-{Path(label(scenario)).name}")
    )
    if not (path / RUNS).is_dir():
        check_unused(path)
    with ExitStack() as stack:
        lock(path, stack)
        (path / RUNS).mkdir(exist_ok=True)
        runs = {path / plan.entry.folder: plan for plan in planned}
        if on_start:
            on_start(list(runs))
        count = workers or fitting_workers(planned[0].scenario)

        def train(folders: Iterable[Path]) -> Failures:
            setups = {folder: Setup(scenario=runs[folder].scenario, data_dir=data) for folder in folders}
            return run_batch(Batch(runs=setups, workers=count, ray_address=ray_address)) if setups else {}

        failures = _complete(runs, train)
        for plan in planned:
            plan.entry.error = str(failures.get(path / plan.entry.folder, {}).get("error", "")) or None
        comparison = Comparison(path, baseline or strategies[0], [plan.entry for plan in planned])
        comparison.write()
    if len(failures) == len(runs) and all(failure["bad_input"] for failure in failures.values()):
        raise InputError(f"{label(scenario)}: {planned[0].entry.error}")
    if report:
        from umbel.results.report import write_report

        write_report(path)
    return comparison


def _plan(
    source: Source,
    strategies: list[str],
    seeds: int | Iterable[int],
    sweep: Mapping[str, Sequence[Any]],
    prints: Fingerprints,
) -> list[_Planned]:
    if len(sweep.get("seed", ())) > 1:
        raise InputError("seed cannot be swept. Give the first seed, and the number of seeds.")
    if isinstance(seeds, int):
        first = load_scenario(source, {key: values[0] for key, values in sweep.items()}).seed
        seeds = range(first, first + min(seeds, MAX_RUNS + 1))
    combinations: list[tuple[Any, ...]] = list(
        itertools.islice(itertools.product(*sweep.values(), strategies, dict.fromkeys(map(int, seeds))), MAX_RUNS + 1)
    )
    if not 0 < len(combinations) <= MAX_RUNS:
        raise InputError(f"a comparison has between 1 and {MAX_RUNS:,} runs")
    planned = {}
    for *values, strategy, seed in combinations:
        settings = dict(zip(sweep, values, strict=True))
        named = gather(strategy, None, None, None)
        if clash := named.keys() & settings:
            raise InputError(f"{strategy!r} names its own {clash.pop()}, so that key cannot also be set")
        scenario = load_scenario(source, named | settings | {"seed": seed})
        with about(label(source)):
            scenario = with_plugin_defaults(scenario)
            load_trace(scenario, load_fleet(scenario))
            fingerprint = prints.of(scenario)
        setting = " ".join(f"{key}={_shown(value)}" for key, value in settings.items() if len(sweep[key]) > 1)
        slug = re.sub(r"[^A-Za-z0-9]+", "-", scenario.strategy.name.rpartition(":")[2]).strip("-")[:40]
        blind = registry.find_class("strategy", scenario.strategy.name).blind and scenario.timing == "model"
        entry = Entry(strategy, setting, seed, f"{RUNS}/{slug}-seed{seed}-{fingerprint}")
        planned[strategy, setting, seed] = _Planned(entry, scenario, _learning(scenario) if blind else None)
    return list(planned.values())


def _learning(scenario: Scenario) -> str:
    dealt_by_name = any(job.hub or job.partition.kind == "natural" for job in scenario.jobs)
    return digest([learning_of(scenario), load_fleet(scenario).names if dealt_by_name else None])


def _shown(value: Any) -> str:
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _complete(runs: dict[Path, _Planned], train: Callable[[Iterable[Path]], Failures]) -> Failures:
    """Train one run of each kind of learning, cost the others from it, and train those where that is not exact."""
    done = {folder for folder in runs if _finished(folder)}
    leaders = {runs[folder].learning or folder: folder for folder in done}
    for folder, plan in runs.items():
        leaders.setdefault(plan.learning or folder, folder)
    first = {*leaders.values(), *(folder for folder in runs if (folder / "checkpoint").exists())} - done
    failures, rest = train(folder for folder in runs if folder in first), []
    for folder in (folder for folder in runs if folder not in first and folder not in done):
        leader, scenario = leaders[runs[folder].learning or folder], runs[folder].scenario
        shutil.rmtree(folder, ignore_errors=True)  # Only a costing that was cut short can be here.
        try:
            if leader in failures:
                raise LearningChangedError
            source = load(leader)
            replay(source, scenario.model_copy(update={"jobs": source.scenario.jobs}), folder, hold=False)
        except LearningChangedError:
            rest.append(folder)
        except Exception as error:
            failures[folder] = portable(error)
    return failures | train(rest)


def _finished(folder: Path) -> bool:
    with suppress(InputError):
        return load(folder).summary["status"] == "finished"
    return False
