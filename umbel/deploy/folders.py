"""A deployment on disk: `authority/`, `server/` and `nodes/NAME/`. It is private, and never overwritten."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jinja2

from umbel.deploy import keys
from umbel.errors import InputError, suggest
from umbel.inputs.text import read_text

TEMPLATES = Path(__file__).parent / "templates"
PUBLIC_PORT = 8443
FIRST_NODE_PORT = 9094
_ADDRESS = re.compile(r"(?:([A-Za-z0-9][A-Za-z0-9.-]*)|\[([0-9A-Fa-f:]+)\])(?::(\d{1,5}))?")


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file, 10**6))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file}: not valid TOML: {error}") from None


@dataclass(frozen=True)
class Server:
    """The server's folder, which holds the nodes' public keys."""

    path: Path
    address: str
    link_port: int

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Open a server's folder, or the one in a whole deployment."""
        path = (folder / "server" if (folder / "server" / "server.toml").exists() else folder).resolve()
        if not (path / "server.toml").exists():
            raise InputError(f"{folder} is not a folder that `umbel deploy init` made for a server")
        settings = read_toml(path / "server.toml")
        return cls(path, settings["address"], settings["link_port"])

    @property
    def link_address(self) -> str:
        return f"127.0.0.1:{self.link_port}"

    @property
    def authority(self) -> Path:
        return self.path / "ca.crt"

    def keys(self, shelf: str) -> dict[str, Path]:
        """Return the public keys on the shelf "keys" or "revoked", by node name."""
        return {file.stem: file for file in sorted((self.path / shelf).glob("*.pub"))}

    def add(self, name: str, parent: Path) -> Path:
        """Write a new node's folder under `parent`, and keep its public key."""
        used = [*self.keys("keys"), *self.keys("revoked")]
        _check_names([*used, name])
        private, public = keys.node_key()
        files = _render("node", name=name, address=self.address, port=FIRST_NODE_PORT + len(used))
        _create(parent / name, files | {"node.key": private, "ca.crt": self.authority.read_bytes()}, "data", "state")
        _create(self.path, {f"keys/{name}.pub": public})
        return parent / name

    def revoke(self, name: str) -> None:
        if name in self.keys("keys"):
            self.keys("keys")[name].rename(self.path / "revoked" / f"{name}.pub")
        elif name not in self.keys("revoked"):
            raise InputError(f"there is no node {name!r}. {suggest(name, self.keys('keys'))}")


def initialise(folder: Path, address: str, names: Sequence[str], link_port: int) -> None:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < (port := int(match[3] or PUBLIC_PORT)) < 2**16:
        raise InputError(f"{address!r} should be a host name or IP address, with an optional :PORT")
    if port == link_port:
        raise InputError(
            f"port {port} is the SuperLink's own, on loopback. Give the proxy another, or set --link-port."
        )
    _check_names(names)
    for taken in (part for part in ("authority", "server", "nodes") if (folder / part).exists()):
        raise InputError(
            f"{folder / taken} exists, and keys are never overwritten. Use `umbel deploy add` for a new node."
        )
    address = f"{match[1] or f'[{match[2]}]'}:{port}"
    authority, authority_key, certificate, key = keys.certificates(match[1] or match[2])
    _create(folder / "authority", {"ca.crt": authority, "ca.key": authority_key})
    files = _render("server", address=address, port=port, link_port=link_port, ipv6=bool(match[2]))
    secrets = {"ca.crt": authority, "server.crt": certificate, "server.key": key}
    _create(folder / "server", files | secrets, "keys", "revoked", "data", "state")
    for name in names:
        Server.open(folder).add(name, folder / "nodes")


def _check_names(names: Sequence[str]) -> None:
    folded = [name.lower() for name in names]
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,31}", name):
            raise InputError(f"{name!r} cannot name a node: use up to 32 letters, digits, '.', '_' and '-'")
        if folded.count(name.lower()) > 1:
            raise InputError(f"the name {name!r} is taken, by a node or by a revoked one")


def _render(role: str, **values: object) -> dict[str, bytes]:
    loader = jinja2.FileSystemLoader([TEMPLATES / role, TEMPLATES / "common"])
    templates = jinja2.Environment(loader=loader, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return {
        name.removesuffix(".in").replace("dot-", "."): templates.get_template(name).render(role=role, **values).encode()
        for name in templates.list_templates(["in"])
    }


def _create(folder: Path, files: Mapping[str, bytes], *empty: str) -> None:
    for taken in (folder / name for name in files if (folder / name).exists()):
        raise InputError(f"{taken} exists, and is never overwritten")
    for path in (folder, *(folder / name for name in empty), *((folder / name).parent for name in files)):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, content in files.items():
        with open(folder / name, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
            stream.write(content)
