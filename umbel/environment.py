"""The environment that umbel's child processes get."""

import os
import socket
import sys
import sysconfig
from pathlib import Path

import tomli_w

PRIVATE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
"""Without these Flower posts telemetry, looks for updates, and installs the app's dependencies at every run."""

_QUICK_RAY = {
    "RAY_free_objects_period_milliseconds": "0",  # Each round then reuses the shared memory of the one before.
    "RAY_max_direct_call_object_size": str(2**20),  # A small model then travels inside the call.
    "RAY_task_events_report_interval_ms": "0",  # Ray would keep a record of each call, for a dashboard that is off.
}


def worker_environment() -> dict[str, str]:
    """Return this environment, with this process's modules importable and its commands first on the path."""
    modules = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    commands = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return (
        {"OPENBLAS_NUM_THREADS": "1"}
        | dict(os.environ)
        | {"PYTHONPATH": modules, "PATH": commands, "PYTHONUNBUFFERED": "1"}
    )


def private_environment(
    scratch: Path, ray_address: str | None = None, link: dict[str, str] | None = None
) -> dict[str, str]:
    """Return an environment in which Flower and Ray stay on loopback, and have a home of their own in `scratch`.

    Ray asks the cloud's metadata service who hosts it unless the home holds `ray_bootstrap_config.yaml`.
    `link` is Flower's connection to a SuperLink. Without it, `flwr run` starts one.
    Joining a cluster at `ray_address` is the one thing that lifts the limit to loopback.
    """
    home = scratch / "home"
    (home / ".flwr").mkdir(parents=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    connections = {"default": "umbel", "umbel": link or {"address": ":local-in-memory:"}}
    (home / ".flwr" / "config.toml").write_text(tomli_w.dumps({"superlink": connections}), encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    kept = ("RAY_AUTH", "RAY_TLS", "RAY_USE_TLS", "RAY_TMPDIR") if ray_address else ()
    inherited = {
        k: v for k, v in worker_environment().items() if not k.startswith(("FLWR_", "RAY_")) or k.startswith(kept)
    }
    return (
        inherited
        | PRIVATE
        | ({} if ray_address else _QUICK_RAY | {"RAY_TMPDIR": str(scratch)})
        | {
            "HOME": str(home),
            "FLWR_HOME": str(home / ".flwr"),
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.3",
            "RAY_ADDRESS": ray_address or "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if ray_address else "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_DEDUP_LOGS": "0",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
    )
