"""Running a grid of experiments, one per core, into folders that a second call goes on with."""

import argparse
import multiprocessing
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import umbel
from umbel.environment import FAST
from umbel.machine import cores
from umbel.results.reading import Result

SCENARIOS = Path(__file__).parent / "scenarios"


@dataclass(frozen=True)
class Case:
    scenario: str
    strategy: str
    seed: int
    settings: dict[str, Any] = field(default_factory=dict)


class Grid:
    """Unlike `umbel compare`, it keeps runs across changes to the code. Delete the folder to measure afresh."""

    def __init__(self, parser: argparse.ArgumentParser, default_out: str) -> None:
        parser.add_argument("--data-dir", type=Path, default=Path("data"))
        parser.add_argument("--out", type=Path, default=Path("runs", default_out))
        parser.add_argument("--processes", type=int, default=cores())
        self.arguments = parser.parse_args()

    def folder(self, case: Case, *more: str) -> Path:
        words = [case.strategy, *(f"{key}={value}" for key, value in case.settings.items()), *more]
        return self.arguments.out / case.scenario / re.sub(r"[^\w.=+-]+", "_", " ".join(words)) / str(case.seed)

    def finished(self, case: Case) -> bool:
        folder = self.folder(case)
        return (folder / "summary.json").exists() and umbel.load(folder).summary["status"] == "finished"

    def run(self, cases: Iterable[Case]) -> list[Result]:
        cases = list(cases)
        if wanted := [case for case in cases if not self.finished(case)]:
            os.environ.update(FAST)
            with multiprocessing.get_context("spawn").Pool(self.arguments.processes) as pool:
                for case, result in zip(wanted, pool.imap(self._one, wanted), strict=True):
                    print(case, result, file=sys.stderr, flush=True)
        return [umbel.load(self.folder(case)) for case in cases]

    def _one(self, case: Case) -> Result:
        file = SCENARIOS / f"{case.scenario}.toml"
        options = {"data_dir": self.arguments.data_dir, "out": self.folder(case), "workers": 1, "report": False}
        source = file if file.exists() else case.scenario
        return umbel.run(source, strategy=case.strategy, seed=case.seed, settings=case.settings, resume=True, **options)

    def reprice(self, case: Case, allocator: str | None, settings: dict[str, Any] | None = None) -> Result:
        out = self.folder(case, "repriced", allocator or "", str(settings or ""))
        if out.exists():
            return umbel.load(out)
        return umbel.reprice(self.folder(case), out, allocator=allocator, settings=settings, report=False)
