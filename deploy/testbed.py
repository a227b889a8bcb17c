"""Rehearse a deployment on one Linux machine, as root: each host has a network namespace and its own folder only.

The namespaces are joined to one another and to nothing else. Hosts start by their systemd units' `ExecStart` lines.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

SERVER_ADDRESS = "10.77.0.1"
_ENTER = """
mount -t tmpfs none /srv && mkdir -p "$2" && mount --bind "$1" "$2" && mount -t tmpfs none "$3" && cd "$2" || exit 1
echo up; sleep infinity & wait
"""


def until(condition: Callable[[], Any], what: str, limit_s: float = 240) -> Any:
    deadline_s = time.monotonic() + limit_s
    while not (found := condition()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"waited {limit_s:g} s for {what}")
        time.sleep(0.2)
    return found


class Hosts:
    def __init__(self, root: Path) -> None:
        """`root` is a folder from `umbel deploy init`. Logs go beside it."""
        self.root = root.resolve()
        self._spaces: dict[str, str] = {}
        self._processes: dict[str, list[subprocess.Popen[str]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for host, space in self._spaces.items():
            self.kill(host)
            subprocess.run(["ip", "netns", "delete", space], check=True)

    def folder(self, host: str) -> Path:
        return self.root / "server" if host == "server" else self.root / "nodes" / host

    def log(self, host: str) -> Path:
        return self.root.parent / f"{host}.log"

    def popen(self, host: str, *command: object, **options: Any) -> subprocess.Popen[str]:
        """Start a command on a host, in its folder."""
        (first,) = psutil.Process(self._power_on(host).pid).children()
        words = ["nsenter", "--target", str(first.pid), "--net", "--mount", "--pid", "--wd", *map(str, command)]
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
        with self.log(host).open("a") as log:
            options = {"stdout": log, "stderr": subprocess.STDOUT} | options
            self._processes[host].append(subprocess.Popen(words, env=environment, text=True, **options))
        return self._processes[host][-1]

    def _power_on(self, host: str) -> subprocess.Popen[str]:
        """Return the process that holds a host's view of processes and files. All of the host ends with it."""
        if host not in self._processes:
            mount = f"/srv/umbel/{'server' if host == 'server' else 'node'}"
            words = ["ip", "netns", "exec", self._space(host), "setpriv", "--pdeathsig", "KILL"]
            words += ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", _ENTER, "enter"]
            words += [str(self.folder(host)), mount, str(self.root)]
            self._processes[host] = [subprocess.Popen(words, stdout=subprocess.PIPE, text=True)]
            if self._processes[host][0].stdout.readline() != "up\n":
                raise OSError(f"the host {host} could not be set up")
        return self._processes[host][0]

    def call(self, host: str, *command: object, limit_s: float = 300) -> tuple[int, str]:
        process = self.popen(host, *command, stdout=subprocess.PIPE)
        printed = process.communicate(timeout=limit_s)[0]
        return process.returncode, printed

    def boot(self, host: str) -> None:
        """Start a host's services, and restart them as systemd would."""
        ready = self.log(host).read_text().count("Ready for") if self.log(host).exists() else 0
        for unit in sorted(self.folder(host).glob("*.service")):
            command = re.findall("ExecStart=(.*)", unit.read_text())[0].replace("/opt/umbel/bin/", "")
            self.popen(host, "sh", "-c", f"while :; do {shlex.join(shlex.split(command))}; sleep 5; done")
        if host == "server":
            until(lambda: self.log(host).read_text().count("Ready for") > ready, "the SuperLink")

    def kill(self, host: str) -> None:
        """End everything on a host at once, as a power cut would."""
        processes = self._processes.pop(host, [])
        for holder in processes[:1]:
            holder.kill()
        for process in processes:
            process.wait()

    def _space(self, host: str) -> str:
        if host not in self._spaces:
            hub = "" if host == "server" else self._space("server")
            number = len(self._spaces) + 1
            space = self._spaces[host] = f"umbel-{os.getpid()}-{number}"
            steps = [f"netns add {space}", f"-n {space} link set lo up"]
            if hub:
                steps += [f"-n {space} link add wire type veth peer name to{number} netns {hub}"]
                steps += [f"-n {hub} link set to{number} master wire up"]
            else:
                steps += [f"-n {space} link add wire address 02:00:00:00:77:01 type bridge"]
            steps += [f"-n {space} address add 10.77.0.{number}/24 dev wire", f"-n {space} link set wire up"]
            steps += [f"-n {space} route add default dev wire"]  # It leads nowhere, but tells Ray the host's address.
            for step in steps:
                subprocess.run(["ip", *step.split()], check=True)
        return self._spaces[host]
