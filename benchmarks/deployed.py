"""Wall time of a deployed round, against the stock Flower app on the same hosts. As root:

PYTHONPATH=deploy python benchmarks/deployed.py --data-dir DIR
"""

import argparse
import tempfile
from pathlib import Path

import tomli_w
from contenders.workload import Workload
from testbed import SERVER_ADDRESS, Hosts
from throughput import marks, mean_round_s, prepare, stock_app

from umbel.deploy.folders import initialise
from umbel.deploy.split import split
from umbel.inputs.scenario_file import load_scenario

NODES = ("n0", "n1")


def measure(folder: Path, data_dir: Path, model: str) -> None:
    job, site = Workload(model, len(NODES), len(NODES), 64, 3, str(folder)), folder / "site"
    scenario = prepare(folder, data_dir, job, 256)
    initialise(site, SERVER_ADDRESS, NODES, 8000)
    split(load_scenario(scenario), folder, site)
    (folder / "s.toml").write_text(tomli_w.dumps(scenario))
    for number, node in enumerate(NODES):
        with (site / "nodes" / node / "node.toml").open("a") as config:
            config.write(f"partition-id = {number}\n")
    with Hosts(site) as hosts:
        for host in ("server", *NODES):
            hosts.boot(host)
        ours = hosts.call("server", "umbel", "run", folder / "s.toml", "--deployment", ".", "--no-report", limit_s=900)[
            1
        ]
        theirs = hosts.call("server", "env", "FLWR_HOME=flower", *stock_app(folder, job), limit_s=900)[1]
    ours_s, theirs_s = (mean_round_s(marks(printed, job.rounds)[:, 0]) for printed in (ours, theirs))
    print(
        f"{model}: umbel {ours_s:.1f} s a round, stock Flower {theirs_s:.1f} s ({theirs_s / ours_s:.1f}×)", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    for name in ("many", "vgg9"):
        with tempfile.TemporaryDirectory() as temporary:
            measure(Path(temporary), parser.parse_args().data_dir, name)
