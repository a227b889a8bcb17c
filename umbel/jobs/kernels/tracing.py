"""Finding out whether a model is a small chain of plain layers, by watching which PyTorch functions it calls."""

import dis
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MOST_PARAMETERS = 2_000_000
MOST_CHANNELS = 24
"""On wider convolutions PyTorch fills the vector units too, and is as fast."""

_RESHAPES = ("flatten", "view", "reshape")
_QUERIES = ("size", "dim", "__len__", "__get__")
_CONSTANTS = (bool, int, float, str, tuple, type(None))
_BUILT_INS = (len, range, enumerate, zip)
_NEVER_RUN = ("__init__", "__annotations__", "__dict__", "__weakref__")
_EFFECTS = {"IMPORT_NAME", "MAKE_FUNCTION", "STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"}


class Step(NamedTuple):
    kind: str
    detail: Any = None
    """A convolution's padding, or the share that dropout drops."""
    weight: int | None = None
    bias: int | None = None
    """Parameters are given by their place in `model.parameters()`."""


class NotPlainError(Exception):
    """The model does something that the compiled layers do not, or PyTorch is the faster on it."""


def trace(model: nn.Module, x: Tensor) -> list[Step]:
    """Return the steps that `model` takes on any batch like `x`, which has three samples or more."""
    parameters = list(model.parameters())
    _require(sum(parameter.numel() for parameter in parameters) <= MOST_PARAMETERS)
    _require(all(map(_is_pure, model.modules())) and all(p.requires_grad and not p._backward_hooks for p in parameters))
    found = []
    for training, batch in ((True, x), (True, x[:1]), (False, x[:2])):
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            recorder = _Recorder(batch.clone(), parameters, training)
            model.train(training)
            try:
                with recorder:
                    output = model(recorder.current)
            except Exception as error:  # A call with arguments that the recorder does not know, among others.
                raise NotPlainError from error
        _require(output is recorder.current and output.ndim == 2)
        found.append(recorder.steps)
    used = sorted(place for step in found[0] for place in (step.weight, step.bias) if place is not None)
    _require(found[0] == found[1] == found[2] and used == list(range(len(parameters))))
    return found[0]


def _require(condition: bool) -> None:
    if not condition:
        raise NotPlainError


def _is_pure(module: nn.Module) -> bool:
    """Tell whether it has no hook and no buffer, and whatever a user has added to it is constant."""
    common, own = vars(nn.Module()), [kind for kind in type(module).__mro__[:-1] if not _is_torch(kind)]
    if any(getattr(module, name) for name in common.keys() - {"_modules", "_parameters", "training"}):
        return False
    added = [value for name, value in vars(module).items() if name not in common and (own or callable(value))]
    added += [value for kind in own for name, value in vars(kind).items() if name not in _NEVER_RUN]
    return all(_only_computes(value) if inspect.isfunction(value) else _is_constant(value) for value in added)


def _only_computes(function: Callable[..., Any]) -> bool:
    names = inspect.getclosurevars(function)
    reached = (*names.globals.values(), *names.nonlocals.values(), *names.builtins.values())
    return all(map(_is_constant, reached)) and not _EFFECTS & {step.opname for step in dis.get_instructions(function)}


def _is_constant(value: Any) -> bool:
    code = isinstance(value, ModuleType) or inspect.isroutine(value)
    return isinstance(value, _CONSTANTS) or (code and _is_torch(value)) or any(value is known for known in _BUILT_INS)


def _is_torch(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return home.partition(".")[0] == "torch"


class _Recorder(TorchFunctionMode):
    """Each call must take the output of the one before. The methods have the signatures of PyTorch's functions."""

    def __init__(self, x: Tensor, parameters: list[nn.Parameter], training: bool) -> None:
        super().__init__()
        self.current, self._training = x, training
        self._places = {id(parameter): place for place, parameter in enumerate(parameters)}
        self.steps: list[Step] = []

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, x = getattr(function, "__name__", ""), self.current
        result = function(*args, **kwargs or {})
        if name in _QUERIES:
            _require(isinstance(result, int | torch.Size | torch.dtype | torch.device))
            return result
        _require(bool(args) and args[0] is x and torch.is_grad_enabled())
        if name in _RESHAPES:
            _require(result.shape == (len(x), x[0].numel()) and result.dtype == x.dtype)
            self.steps += [Step("flatten")] if x.ndim > 2 else []
        elif x.ndim not in (2, 4):
            raise NotPlainError
        elif name in ("relu", "relu_", "tanh"):
            self.steps.append(Step(name.rstrip("_")))
        elif name != "contiguous":
            _require(name in ("linear", "conv2d", "max_pool2d", "dropout") and (x.ndim == 4 or name[-2:] != "2d"))
            self.steps.append(getattr(self, f"_{name}")(*args[1:], **kwargs or {}))
        self.current = result
        return result

    def _linear(self, weight: Tensor, bias: Tensor | None = None) -> Step:
        _require(self.current.ndim == weight.ndim == 2)
        return self._weighted("linear", None, weight, bias)

    def _conv2d(
        self, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Step:
        if padding == "same" and all(side % 2 for side in weight.shape[2:]):
            padding = [side // 2 for side in weight.shape[2:]]
        _require(not isinstance(padding, str) and _pair(stride) == _pair(dilation) == (1, 1) and groups == 1)
        _require(len(weight) <= MOST_CHANNELS)
        return self._weighted("convolution", _pair(padding), weight, bias)

    def _weighted(self, kind: str, detail: Any, weight: Tensor, bias: Tensor | None) -> Step:
        _require(id(weight) in self._places)
        _require(bias is None or (id(bias) in self._places and bias.shape == weight.shape[:1]))
        return Step(kind, detail, self._places[id(weight)], self._places.get(id(bias)))

    def _max_pool2d(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, *flags: bool, **named: bool
    ) -> Step:
        sizes = kernel_size, stride or kernel_size, padding, dilation
        _require(list(map(_pair, sizes)) == [(2, 2), (2, 2), (0, 0), (1, 1)] and not any((*flags, *named.values())))
        return Step("max_pool")

    def _dropout(self, p: float = 0.5, training: bool = True, inplace: bool = False) -> Step:
        _require(p < 1 and training == self._training)
        return Step("dropout", p)


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else tuple(value) * (2 // len(value))
