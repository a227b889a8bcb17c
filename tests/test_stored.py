"""What earlier releases wrote still opens. The folders in `stored/` are never regenerated."""

import shutil
from pathlib import Path

import pytest
from oracle import audit

import umbel


@pytest.mark.parametrize("stored", sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_reports_reprices_and_resumes(stored, tmp_path, cli):
    folder = shutil.copytree(stored, tmp_path / "run")
    before, ledger = umbel.load(folder), (folder / "tasks.csv").read_bytes()
    assert cli("report", folder)[0] == 0
    assert umbel.reprice(folder, "repriced", report=False).energy_j == pytest.approx(before.energy_j, rel=1e-3)
    after = umbel.run(out=folder, resume=True, settings={"max_rounds": 4}, workers=1, report=False)
    assert (folder / "tasks.csv").read_bytes().startswith(ledger) and after.jobs["a"]["rounds"] == 4
    assert after.jobs["a"]["initial"] == pytest.approx(before.jobs["a"]["initial"], rel=1e-4)
    audit(folder)
