"""Keeping Ray from starting the parts that reach out or answer anyone, for which it has no setting.

`python -m umbel.engines.lean_ray SCRIPT ARGUMENT...` runs one of Ray's agents as though `ray[default]` were missing.
"""

import runpy
import sys
from typing import Any


def trim_ray() -> None:
    """Call this before `ray.init`, in the same process.

    Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which asks the cloud's
    metadata service who hosts it. And where Prometheus's client is installed, as it is with Jupyter or
    `ray[default]`, Ray's autoscaler and its agent serve metrics to anyone.
    """
    from ray._private import node, services

    _hide_extras()
    _replace(node.Node, "start_api_server", None)
    _replace(node.Node, "start_monitor", None)
    _replace(services, "_build_python_executable_command_memory_profileable", [sys.executable, "-uP", "-m", __name__])


def _hide_extras() -> None:
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]


def _replace(owner: object, function: str, result: Any) -> None:
    getattr(owner, function)  # If Ray has moved it, stop here.
    setattr(owner, function, lambda *_, **__: result)


if __name__ == "__main__":
    _hide_extras()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
