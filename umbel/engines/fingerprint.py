"""What must be unchanged for a finished run to stand in for a new one: its scenario, the code and the data."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import umbel
from umbel.client.shards import Shards
from umbel.errors import about
from umbel.inputs.code import find, source_file
from umbel.inputs.fleet_file import file_digests
from umbel.inputs.scenario_file import code_references
from umbel.jobs.data import Samples
from umbel.jobs.sources import open_source
from umbel.machine import uses_gpu, versions
from umbel.scenario import Job, Scenario
from umbel.strategies import registry


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Fingerprints:
    """Reads each data set and each folder of code once. Missing or malformed ones raise `InputError`."""

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._known: dict[Any, Any] = {}

    def of(self, scenario: Scenario) -> str:
        names = [getattr(scenario, kind).name for kind in ("strategy", "allocator")]
        named = [
            registry.references(kind).get(name) for kind, name in zip(("strategy", "allocator"), names, strict=True)
        ]
        homes = {_home(reference) for reference in (*code_references(scenario), *filter(None, named))}
        code = [self._code(home) for home in sorted(homes | {Path(umbel.__file__).parent})]
        data = [self._data(scenario, job) for job in scenario.jobs]
        if scenario.hardware not in self._known:
            self._known[scenario.hardware] = uses_gpu(scenario)
        return digest(
            [scenario.plain(), code, versions(), data, file_digests(scenario), self._known[scenario.hardware]]
        )

    def _code(self, home: Path) -> str:
        """Hash the Python files of a folder and of its packages, since a user's file may import its neighbours."""
        if home not in self._known:
            files = [*home.glob("*.py"), *(f for init in home.glob("*/__init__.py") for f in init.parent.rglob("*.py"))]
            self._known[home] = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
        return self._known[home]

    def _data(self, scenario: Scenario, job: Job) -> list[str]:
        key = job.model_dump_json(include={"dataset", "hub", "image_size", "loss", "partition", "train_samples"})
        key += str(scenario.devices.count)
        if key not in self._known:
            with about(f"jobs.{job.name}.dataset"):
                shards = Shards.dealt(scenario, job, self._data_dir, make=True)
                source = open_source(job, self._data_dir, scenario.devices.count, False)
                self._known[key] = [shards.digest, Samples.of(source, "test", job).digest]
        return self._known[key]


def _home(reference: str) -> Path:
    if file := source_file(reference):
        return file.parent
    find(reference)
    module = sys.modules[reference.partition(":")[0].partition(".")[0]]
    return Path(getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", [])), ".") + "/x").parent
