"""Finding out whether a model takes its inputs for ids, which any scaling would destroy."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from umbel.jobs.outputs import tensors

_INDEX_ARGUMENT = {"embedding": 0, "embedding_bag": 0, "one_hot": 0, "getitem": 1, "index_select": 2, "gather": 2}
_KEEP_VALUES = {
    *("getitem", "long", "int", "float", "to", "type", "round", "clone", "contiguous", "detach", "split", "chunk"),
    *("unbind", "view", "reshape", "flatten", "squeeze", "unsqueeze", "t", "transpose", "permute"),
}


def looks_up(model: nn.Module, x: Tensor) -> bool:
    """Tell whether the model uses values of `x` as indices, as they are or after sums of whole numbers."""
    with _Watch(x) as watch, suppress(Exception), torch.no_grad():  # Most other models refuse whole numbers.
        model(x)
    return watch.found


class _Watch(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.found, self._ids = False, {id(x): x}

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        given = [*args, *(kwargs or {}).values()]
        if name in _INDEX_ARGUMENT:
            self.found |= any(id(index) in self._ids for index in tensors(given[_INDEX_ARGUMENT[name] :][:1]))
        result = function(*args, **kwargs or {})
        ids = [tensor for tensor in tensors(given) if id(tensor) in self._ids]
        for output in tensors(result) if ids else ():
            whole = all(tensor.dtype in (torch.int32, torch.int64) for tensor in (*ids, output))
            if name in _KEEP_VALUES or (whole and "mul" not in name):
                self._ids[id(output)] = output
        return result
