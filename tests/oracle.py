"""Every second and joule of a run, recomputed from its folder with nothing of umbel's."""

import csv
import json
import math
import tomllib
from collections import defaultdict

from pytest import approx


def rows(folder, name):
    def value(key, text):
        return text if key in ("job", "device", "kind", "status", "fixed") else float(text) if text else None

    with open(folder / name, newline="", encoding="utf-8") as file:
        return [{key: value(key, text) for key, text in row.items()} for row in csv.DictReader(file)]


def end_s(task):
    return sum(task[key] for key in ("start_s", "download_s", "compute_s", "wait_s", "upload_s"))


def rate_bps(task, peers, radio):
    """`peers` are the tasks that share the band with `task`, itself included."""
    width_hz = radio["bandwidth_hz"] / {"fdma": len(peers), "ofdma": radio["blocks"]}.get(radio["access"], 1)
    noise_w = 1e-3 * 10 ** ((-174 + 10 * math.log10(width_hz) + radio["noise_figure_db"]) / 10) + task["interference_w"]
    if radio["access"] == "noma":
        noise_w += sum(peer["power_w"] * peer["gain"] for peer in peers if peer["gain"] < task["gain"])
    return width_hz * math.log2(1 + task["power_w"] * task["gain"] / noise_w)


def band_of(task, radio):
    return task["job"] if radio["sharing"] == "per-job" and radio["access"] != "ofdma" else ""


def audit(folder):
    """Check a run in step, under Eq. 6, in which no task was cut short."""
    scenario = tomllib.loads((folder / "scenario.toml").read_text())
    summary, radio = json.loads((folder / "summary.json").read_text()), scenario["radio"]
    fleet = {device["device"]: device for device in rows(folder, "fleet.csv")}
    jobs = {job["name"]: job for job in scenario["jobs"]}
    by_round, clock_s, energy_j, ends_s = defaultdict(list), 0.0, defaultdict(float), {}
    for task in rows(folder, "tasks.csv"):
        by_round[task["round"]].append(task)
    for number, tasks in by_round.items():
        assert min(task["start_s"] for task in tasks) == approx(clock_s)
        trained = [task for task in tasks if task["kind"] == "train"]
        assert len({task["device"] for task in trained}) == len(trained)
        for task in tasks:
            device, cycles = fleet[task["device"]], task["samples"] * jobs[task["job"]]["cycles_per_sample"]
            peers = [peer for peer in trained if band_of(peer, radio) == band_of(task, radio)]
            upload_s = task["bits"] / rate_bps(task, peers if task["kind"] == "train" else [task], radio)
            assert device["min_cpu_hz"] <= task["cpu_hz"] <= device["max_cpu_hz"]
            assert device["min_power_w"] <= task["power_w"] <= device["max_power_w"]
            assert task["compute_s"] == approx(cycles / task["cpu_hz"], rel=1e-12)
            assert task["compute_j"] == approx(device["capacitance"] * cycles * task["cpu_hz"] ** 2, rel=1e-12)
            assert task["upload_s"] == approx(upload_s, rel=1e-7)
            assert task["upload_j"] == approx(upload_s * task["power_w"], rel=1e-7)
            energy_j[task["job"]] += task["compute_j"] + task["upload_j"]
        for band in {band_of(task, radio) for task in trained}:
            queue, free_s = [task for task in trained if band_of(task, radio) == band], 0.0
            for task in sorted(queue, key=lambda t: t["download_s"] + t["cycles"] / fleet[t["device"]]["max_cpu_hz"]):
                ready_s = task["start_s"] + task["download_s"] + task["compute_s"]
                assert task["wait_s"] == approx(max(free_s - ready_s, 0) if radio["access"] == "tdma" else 0, abs=1e-12)
                free_s = end_s(task)
        clock_s = ends_s[number] = max(map(end_s, tasks))
    for row in rows(folder, "rounds.csv"):
        own = [task for task in by_round[row["round"]] if task["job"] == row["job"]]
        assert row["end_s"] == approx(ends_s[row["round"]])
        assert row["energy_j"] == approx(sum(task["compute_j"] + task["upload_j"] for task in own))
    working_s = defaultdict(float)
    for task in (task for tasks in by_round.values() for task in tasks):
        working_s[task["device"]] += task["compute_s"] + task["upload_s"]
    idle_j = sum(device["idle_power_w"] * (clock_s - working_s[name]) for name, device in fleet.items())
    assert summary["time_s"] == approx(clock_s) and clock_s > 0
    assert summary["energy_j"] == approx(sum(energy_j.values()) + idle_j)
    assert {name: job["energy_j"] for name, job in summary["jobs"].items()} == approx(dict(energy_j))


def stepped_upload_s(tasks, radio, steps=20_000):
    """Send each task's bits in small steps of time, beside whoever is on the air."""
    ready_s = [task["start_s"] + task["download_s"] + task["compute_s"] for task in tasks]
    step_s, now_s = max(map(end_s, tasks)) / steps, 0.0
    left_bits, air_s = [task["bits"] for task in tasks], [0.0] * len(tasks)
    while any(bits > 0 for bits in left_bits):
        on_air = [i for i in range(len(tasks)) if ready_s[i] <= now_s + step_s / 2 and left_bits[i] > 0]
        for i in on_air:
            peers = [tasks[j] for j in on_air if band_of(tasks[j], radio) == band_of(tasks[i], radio)]
            left_bits[i] -= rate_bps(tasks[i], peers, radio) * step_s
            air_s[i] += step_s
        now_s += step_s
    return air_s, step_s
