"""Finding a user's class or function from `module:name` or `file.py:name`."""

import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from umbel.errors import InputError, explain, suggest

FILE_MODULE = "umbel_user_"
ADDED_FOLDERS: list[str] = []
"""What umbel has put on `sys.path`."""


def is_reference(text: str) -> bool:
    return ":" in text and text.rpartition(":")[2].isidentifier()


def source_file(reference: str) -> Path | None:
    """Return the file that a `file.py:name` reference names."""
    home = reference.rpartition(":")[0]
    return Path(home) if is_reference(reference) and home.endswith(".py") else None


def anchor(reference: str, folder: Path) -> str:
    """Make a `file.py:name` reference absolute, and leave any other text as it is."""
    file = source_file(reference)
    return f"{(folder / file.expanduser()).resolve()}:{reference.rpartition(':')[2]}" if file else reference


def reference_to(plugin: str | type) -> str:
    """Return the `module:name` of a class, and leave text as it is."""
    if not isinstance(plugin, type):
        return plugin
    if getattr(sys.modules.get(plugin.__module__), plugin.__qualname__, None) is not plugin:
        raise InputError(
            f"the class {plugin.__qualname__} is not what {plugin.__module__} holds under that name. "
            "Define it at the top level of a module, script or notebook, and give its latest definition."
        )
    return f"{plugin.__module__}:{plugin.__qualname__}"


def find(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    file = source_file(reference)
    if file and not file.is_file():
        raise InputError(f"there is no file {file}. {suggest(file.name, (f.name for f in file.parent.glob('*.py')))}")
    try:
        module = _load_file(file) if file else _load_module(home)
    except Exception as error:
        raise InputError(f"{home} cannot be imported:\n{explain(error)}") from error
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{home} has no class or function {name!r}. {suggest(name, own)}")
    return getattr(module, name)


def _load_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())
    return importlib.import_module(name)


def _load_file(file: Path) -> ModuleType:
    """Import a file under a name made from its text, so that an edit takes effect in a notebook."""
    source = file.read_bytes()
    name = f"{FILE_MODULE}{hashlib.sha256(bytes(file) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        _make_importable(file.parent)
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: Path) -> None:
    """A file's neighbours come before the working folder, which Ray puts on its workers' path and others do not."""
    if str(folder) not in sys.path:
        places = (place for place, entry in enumerate(sys.path) if entry in ("", str(Path.cwd())))
        sys.path.insert(next(places, len(sys.path)), str(folder))
        ADDED_FOLDERS.append(str(folder))
