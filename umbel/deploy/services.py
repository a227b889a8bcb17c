"""Starting a host's Flower process from its folder, and keeping the SuperLink's list of nodes."""

import json
import os
import ssl
import subprocess
import time
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import NoReturn

import httpx
from flwr.cli.supernode.register import try_load_public_key
from flwr.cli.typing import SuperLinkConnection
from flwr.cli.utils import init_http_client_from_connection
from flwr.proto.control_pb2 import ListNodesRequest, RegisterNodeRequest, UnregisterNodeRequest

from umbel.client.node import Node
from umbel.deploy.folders import Server, read_toml
from umbel.environment import PRIVATE, worker_environment
from umbel.errors import InputError, RunError, about


def _environment(folder: Path) -> dict[str, str]:
    quick = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1"}
    homes = {"FLWR_HOME": str(folder / "state" / "flower"), "NUMBA_CACHE_DIR": str(folder / "state" / "numba")}
    return quick | worker_environment() | PRIVATE | homes


def is_up(server: Server) -> bool:
    trust = ssl.create_default_context(cafile=server.authority)
    try:
        return httpx.get(f"https://{server.link_address}/health", timeout=2, trust_env=False, verify=trust).is_success
    except httpx.HTTPError:
        return False


def synchronise(server: Server) -> None:
    """Register the folder's keys that the SuperLink has never seen, and unregister the revoked ones."""
    os.environ["no_proxy"] = "127.0.0.1"
    connection = SuperLinkConnection(name="umbel", address=server.link_address, root_certificates=str(server.authority))
    with redirect_stdout(None), closing(init_http_client_from_connection(connection)) as link:
        known = {node.public_key: node for node in link.ListNodes(ListNodesRequest()).nodes_info}
        for name, file in server.keys("keys").items():
            if (key := try_load_public_key(file)) not in known:
                link.RegisterNode(RegisterNodeRequest(public_key=key, name=name))
        for file in server.keys("revoked").values():
            if (node := known.get(try_load_public_key(file))) and node.status != "unregistered":
                link.UnregisterNode(UnregisterNodeRequest(node_id=node.node_id))


def serve(server: Server) -> None:
    """Run the SuperLink on loopback until it ends. Flower checks node keys only over TLS, so it has that too."""
    if is_up(server):
        raise RunError(f"a SuperLink already listens on {server.link_address}")
    command = ["flower-superlink", "--host", "127.0.0.1", "--port", str(server.link_port)]
    command += [
        "--enable-supernode-auth",
        "--database",
        "state/superlink.db",
        "--disable-runtime-dependency-installation",
    ]
    command += ["--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.crt", "--ssl-keyfile", "server.key"]
    with subprocess.Popen(command, cwd=server.path, env=_environment(server.path), umask=0o077) as link:
        try:
            while link.poll() is None and not is_up(server):
                time.sleep(0.2)
            if link.poll() is None:
                synchronise(server)
                print(f"Ready for {', '.join(server.keys('keys')) or 'no node'}.", flush=True)
            if link.wait():
                raise RunError(f"the SuperLink ended with status {link.returncode}")
        finally:
            link.terminate()


def be_node(folder: Path) -> NoReturn:
    """Become the SuperNode of a node's folder."""
    file = folder.resolve() / "node.toml"
    settings = read_toml(file)
    os.chdir(file.parent)
    with about(str(file)):
        if missing := [key for key in ("server", "port") if key not in settings]:
            raise InputError(f"{missing[0]} is missing")
        address, port = str(settings.pop("server")), str(settings.pop("port"))
        config = {key.replace("_", "-"): value for key, value in settings.items()}
        Node.of(config)
    command = ["flower-supernode", "--superlink", address, "--root-certificates", "ca.crt", "--port", port]
    command += ["--auth-supernode-private-key", "node.key"]
    if config:
        command += ["--node-config", " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())]
    os.umask(0o077)
    os.execvpe(command[0], command, _environment(file.parent))
