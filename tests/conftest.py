import copy
import itertools
import os
import subprocess
import sys

import pytest
import tomli_w
from hypothesis import settings as hypothesis_settings

import umbel
from umbel.environment import PRIVATE

os.environ.update(PRIVATE)
hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

SMALL = {
    "max_rounds": 4,
    "hardware": "cpu",
    "strategy": "random",
    "allocator": "max",
    "devices": {"count": 8},
    "training": {"max_devices": 3, "partition": {"kind": "dirichlet", "beta": 1.0}},
    "jobs": [
        {"name": "a", "dataset": "digits", "model": "mlp", "cycles_per_sample": 4e6, "target_accuracy": 0.999},
        {"name": "b", "dataset": "digits", "model": "lenet", "cycles_per_sample": 9e6, "target_accuracy": 0.999},
    ],
}


@pytest.fixture
def small():
    return copy.deepcopy(SMALL)


@pytest.fixture
def scenario_file(tmp_path):
    (tmp_path / "small.toml").write_text(tomli_w.dumps(SMALL))
    return tmp_path / "small.toml"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(tmp_path):
    """Run the small scenario in this process, with dotted keys changed."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def start(settings=None, scenario=SMALL, **options):
        return umbel.run(scenario, settings=settings, **{"out": next(folders), "workers": 1, "report": False} | options)

    return start


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path_factory):
    """Run a command in this process. Return its exit status and all that it printed."""
    from umbel.cli import main

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["umbel", *map(str, words)])
        for name in ("MPLCONFIGDIR", "CUDA_CACHE_PATH"):
            monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp()))
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            main()
        return int(ended.value.code or 0), "".join(capsys.readouterr())

    return call


@pytest.fixture
def spawn():
    """Start a command as a process of its own."""
    started = []

    def start(*words, **options):
        command = [sys.executable, "-m", "umbel", *map(str, words)]
        started.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()
