"""An object's ordinary state as JSON and arrays. Nothing is pickled, and restoring imports and calls no stored name."""

import builtins
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from umbel.arrays import Array

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_CODE = (FunctionType, BuiltinFunctionType, MethodType, ModuleType, type)
_MADE_BY_CONSTRUCTOR = {"made": True}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class UnsavableError(Exception):
    """An attribute is not ordinary state."""


def freeze(owner: Any) -> tuple[Any, dict[str, Array]]:
    """Return what `owner.get_state()` gives, or else all its attributes. The arrays are not copied."""
    writer = _Writer()
    state = owner.get_state() if hasattr(owner, "get_state") else vars(owner)
    return writer.write(state, type(owner).__name__, 0), writer.arrays


def restore(owner: Any, tree: Any, arrays: dict[str, Array]) -> None:
    """Put saved state into a newly built `owner`."""
    if hasattr(owner, "set_state"):
        owner.set_state(_Reader(arrays).read(tree, None))
    else:
        vars(owner).update(_Reader(arrays).read(tree, vars(owner)))


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._seen: dict[int, tuple[int, Any]] = {}

    def write(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, _CODE) and depth == 1:
            return _MADE_BY_CONSTRUCTOR
        if id(value) in self._seen:  # Two names for one object must stay one object.
            return {"same": self._seen[id(value)][0]}
        number = len(self._seen)
        self._seen[id(value)] = number, value
        return {"id": number, **self._describe(value, kind, path, depth, number)}

    def _describe(self, value: Any, kind: type, path: str, depth: int, number: int) -> dict[str, Any]:
        def inner(item: Any, key: Any = None) -> Any:
            return self.write(item, f"{path}.{key}" if isinstance(key, str) else path, depth + 1)

        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {"scalar": value.item(), "dtype": value.dtype.name}
        if kind is np.ndarray and value.dtype.kind in "biuf":
            self.arrays[str(number)] = np.asarray(value, order="C")
            return {"array": str(number)}
        if kind in _CONTAINERS.values():
            return {"items": list(map(inner, value)), "type": kind.__name__, "maxlen": getattr(value, "maxlen", None)}
        if kind in _MAPPINGS.values():
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            if factory in (None, "int", "float", "list", "dict", "set") or depth == 1:
                pairs = [[inner(key), inner(item, key)] for key, item in value.items()]
                return {"pairs": pairs, "type": kind.__name__, "factory": factory}
        elif kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return {"generator": value.bit_generator.state}
        elif kind is random.Random:
            return {"random": inner(value.getstate())}
        elif isinstance(value, PurePath):
            return {"path": str(value)}
        elif _is_plain(kind):
            name = [kind.__module__, kind.__qualname__]
            if isinstance(value, Enum):
                return {"class": name, "member": value.name}
            if isinstance(value, tuple):
                return {"class": name, "fields": list(map(inner, value))}
            return {"class": name, "attributes": {key: inner(item, key) for key, item in vars(value).items()}}
        raise UnsavableError(
            f"{path} holds a {kind.__name__}, which cannot be saved without pickle. Give {path.partition('.')[0]} the "
            "methods get_state(), returning numbers, strings, lists, dicts and NumPy arrays, and set_state(state)."
        )


def _is_plain(kind: type) -> bool:
    """Tell whether instances hold nothing but their attributes, or are named tuples or enumerations."""
    if "<locals>" in kind.__qualname__ or issubclass(kind, _CODE):
        return False
    if issubclass(kind, Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    return kind.__dictoffset__ != 0 and all(
        base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE_TYPE and not getattr(base, "__slots__", ())
        for base in kind.__mro__[:-1]
    )


class _Reader:
    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays
        self._seen: dict[int, Any] = {}

    def read(self, node: Any, fresh: Any) -> Any:
        """Rebuild a value. `fresh` is what the constructor put in its place."""
        if not isinstance(node, dict):
            return node
        if node == _MADE_BY_CONSTRUCTOR:
            return fresh
        if "same" in node:
            return self._seen[node["same"]]
        value = self._seen[node["id"]] = self._build(node, fresh)
        return value

    def _build(self, node: dict[str, Any], fresh: Any) -> Any:
        if "scalar" in node:
            return np.dtype(node["dtype"]).type(node["scalar"])
        if "array" in node:
            return self._arrays[node["array"]].copy()
        if "items" in node:
            items = [self.read(item, None) for item in node["items"]]
            return deque(items, node["maxlen"]) if node["type"] == "deque" else _CONTAINERS[node["type"]](items)
        if "pairs" in node:
            mapping: Any = _MAPPINGS[node["type"]]()
            if node["factory"]:
                safe = {name: getattr(builtins, name) for name in ("int", "float", "list", "dict", "set")}
                mapping.default_factory = safe.get(node["factory"]) or fresh.default_factory
            for stored, item in node["pairs"]:
                key = self.read(stored, None)
                mapping[key] = self.read(item, fresh.get(key) if isinstance(fresh, dict) else None)
            return mapping
        if "generator" in node:
            generator = np.random.default_rng()
            generator.bit_generator.state = node["generator"]
            return generator
        if "random" in node:
            source = random.Random()
            source.setstate(self.read(node["random"], None))
            return source
        return Path(node["path"]) if "path" in node else self._instance(node)

    def _instance(self, node: dict[str, Any]) -> Any:
        module, name = node["class"]
        kind: Any = sys.modules.get(module)
        for part in name.split("."):
            kind = getattr(kind, part, None)
        if not (isinstance(kind, type) and _is_plain(kind)):
            raise UnsavableError(f"the checkpoint holds a {name}, but the plug-in has not imported it from {module}")
        if "member" in node:
            return vars(kind)["_member_map_"][node["member"]]
        if "fields" in node:
            return tuple.__new__(kind, [self.read(item, None) for item in node["fields"]])
        instance: Any = object.__new__(kind)
        self._seen[node["id"]] = instance
        vars(instance).update({key: self.read(item, None) for key, item in node["attributes"].items()})
        return instance
