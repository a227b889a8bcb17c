"""Names for classes and functions, and the way back from a name to what is already loaded."""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from umbel.inputs.code import FILE_MODULE
from umbel.inputs.libraries import is_own


def module_name(name: str) -> str:
    """Return a name that survives an edit: a plug-in's file is imported under one made from its text."""
    return vars(sys.modules[name])["__file__"] if name.startswith(FILE_MODULE) and name in sys.modules else name


def name_of(value: Any) -> tuple[str, str]:
    if isinstance(value, ModuleType):
        return module_name(value.__name__), ""
    return module_name(str(getattr(value, "__module__", ""))), getattr(value, "__qualname__", "")


def code_name(code: CodeType, scope: dict[str, Any]) -> tuple[str, str]:
    """Name a lambda or an inner function. Several may share a qualified name, so their instructions are part of it."""

    def text(part: Any) -> Any:
        if isinstance(part, CodeType):
            return part.co_code, part.co_names, part.co_varnames, part.co_freevars, list(map(text, part.co_consts))
        return sorted(map(repr, part)) if isinstance(part, frozenset) else part

    digest = hashlib.sha256(repr(text(code)).encode()).hexdigest()[:12]
    return module_name(scope.get("__name__", "")), f"{code.co_qualname} {digest}"


class Names:
    """Finds names among the modules that are loaded, as the plug-in `kind` sees them."""

    def __init__(self, kind: type) -> None:
        self._homes = {module_name(base.__module__): sys.modules.get(base.__module__) for base in kind.__mro__[-2::-1]}

    def module(self, name: str) -> ModuleType | None:
        if found := self._homes.get(name) or sys.modules.get(name):
            return found
        return next((sys.modules[key] for key in reversed(list(sys.modules)) if module_name(key) == name), None)

    def is_plugin(self, name: str) -> bool:
        """Tell whether a module is the user's own, or defines the plug-in."""
        module = self.module(name)
        return module is not None and (name in self._homes or is_own(module))

    def find(self, module: str, name: str) -> Any:
        found: Any = self.module(module)
        for part in name.split(".") if name else ():
            found = inspect.getattr_static(found, part, None)
        return found.__func__ if isinstance(found, staticmethod | classmethod) else found

    def code(self, module: str, name: str) -> tuple[CodeType, dict[str, Any]] | None:
        """Return the lambda or inner function of this `code_name`, with its globals."""
        scope = vars(self.module(module)) if self.is_plugin(module) else {}
        wanted = (code for code in _codes(list(scope.values()), scope, set()) if name.startswith(code.co_qualname))
        return next(((code, scope) for code in wanted if code_name(code, scope)[1] == name), None)


def _codes(values: Any, scope: dict[str, Any], seen: set[int]) -> Iterator[CodeType]:
    """Yield the code of one module that can be reached from `values`."""
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        inner: Any = ()
        if isinstance(value, CodeType):
            yield value
            inner = value.co_consts
        elif isinstance(value, FunctionType):
            inner = [value.__code__ if value.__globals__ is scope else None, *vars(value).values()]
        elif isinstance(value, type) and value.__module__ == scope["__name__"]:
            inner = vars(value).values()
        elif isinstance(value, staticmethod | classmethod):
            inner = [value.__func__]
        elif type(value) in (dict, list, tuple):
            inner = value.values() if isinstance(value, dict) else value
        yield from _codes(inner, scope, seen)
