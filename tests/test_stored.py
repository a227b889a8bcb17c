"""What earlier releases wrote still opens. The folders in `stored/` are never regenerated."""

import shutil
from pathlib import Path

import pytest
from oracle import audit

import umbel

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_run_reports_reprices_and_resumes(stored, tmp_path, cli):
    folder = shutil.copytree(stored, tmp_path / "run")
    before, ledger = umbel.load(folder), (folder / "tasks.csv").read_bytes()
    assert cli("report", folder)[0] == 0
    assert umbel.reprice(folder, "repriced", report=False).energy_j == pytest.approx(before.energy_j, rel=1e-3)
    after = umbel.run(out=folder, resume=True, settings={"max_rounds": 4}, workers=1, report=False)
    assert (folder / "tasks.csv").read_bytes().startswith(ledger) and after.jobs["a"]["rounds"] == 4
    assert after.jobs["a"]["initial"] == pytest.approx(before.jobs["a"]["initial"], rel=1e-4)
    audit(folder)


def test_a_format_1_run_repeats_and_resumes_in_its_own_arithmetic(run, tmp_path):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "old")
    again = run(scenario=folder / "scenario.toml")
    assert again.tasks["loss"] == pytest.approx(umbel.load(folder).tasks["loss"], rel=1e-5)
    (tmp_path / "own.toml").write_text((folder / "scenario.toml").read_text().replace("format = 1", ""))
    assert run(scenario="own.toml").tasks["loss"] != pytest.approx(again.tasks["loss"], rel=1e-5)  # Other dropout.
    resumed = run({"max_rounds": 3}, "own.toml", out=folder, resume=True)
    assert resumed.jobs["a"]["rounds"] == 3 and not resumed.scenario.jobs[0].compiled_layers
