"""A job's model, with its state in one flat buffer, and the inputs that it is fed."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from umbel.arrays import Array, stream
from umbel.errors import InputError, suggest
from umbel.inputs.code import find, is_reference
from umbel.jobs.data import Spec
from umbel.jobs.encodings import Layout
from umbel.jobs.folding import fold_pooling
from umbel.jobs.models import build_model
from umbel.machine import keep_freed_memory
from umbel.scenario import Job, Scenario

if TYPE_CHECKING:
    from umbel.jobs.kernels.chain import Chain

LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross-entropy": partial(functional.cross_entropy, reduction="none"),
    "mse": lambda outputs, targets: (outputs.reshape(targets.shape) - targets).square().mean(dim=1),
}


def choose_hardware(scenario: Scenario) -> torch.device:
    """Return where to compute, and set PyTorch to repeat its arithmetic there."""
    torch.set_num_threads(scenario.threads)
    keep_freed_memory()
    if scenario.hardware == "cpu" or (scenario.hardware == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError('hardware is "cuda", but PyTorch finds no GPU here')
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return torch.device("cuda")


def named_function(name: str, known: dict[str, Callable[..., Tensor]], key: str) -> Callable[..., Tensor]:
    if name not in known and not is_reference(name):
        raise InputError(f"{key}: {name!r} is not known. {suggest(name, known)}")
    return known.get(name) or find(name)


class Network:
    """Frozen parameters are neither sent nor charged: everyone builds the same ones from the seed."""

    def __init__(self, job: Job, spec: Spec, seed: int, hardware: torch.device) -> None:
        self.job, self.hardware, self.input_values = job, hardware, math.prod(spec.shape)
        self.loss = named_function(job.loss, LOSSES, "loss")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(stream(seed, "weights", job.name).integers(2**63)))
            self.model = build_model(job.model, spec.shape, spec.outputs).float().to(hardware)
        self._parameters: list[Tensor] = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
        if not self._parameters:
            raise InputError(f"{job.model} has no parameter to train")
        saved = {id(tensor) for tensor in self.model.state_dict(keep_vars=True).values()}
        buffers = [(module, name) for module in self.model.modules() for name, _ in module.named_buffers(recurse=False)]
        self._buffers: list[list[tuple[nn.Module, str]]] = [
            [
                (m, name)
                for m, name in buffers
                if id(getattr(m, name)) in saved and getattr(m, name).is_floating_point() == f
            ]
            for f in (False, True)
        ]
        sizes = [sum(getattr(module, name).numel() for module, name in kind) for kind in self._buffers]
        self.layout = Layout(sizes[0], sizes[1], sum(p.numel() for p in self._parameters), self._parameters[-1].numel())
        self.flat = torch.cat([parameter.detach().reshape(-1) for parameter in self._parameters])
        pieces = self.flat.split([parameter.numel() for parameter in self._parameters])
        self._pieces = [piece.view(p.shape) for p, piece in zip(self._parameters, pieces, strict=True)]
        self._bind()
        stored = (*spec.shape[1:], spec.shape[0]) if len(spec.shape) == 3 else spec.shape
        mean, deviation = (torch.tensor(values, device=hardware) for values in (spec.mean, spec.deviation))
        self._scale, self._shift = ((factor / deviation).expand(stored).contiguous() for factor in (1.0, -mean))
        self._chain: Chain | None = None
        self.compiled = job.compiled_layers and hardware.type == "cpu" and self._compile(spec.shape)
        if job.fold_pooling and hardware.type == "cpu" and not self._chain:
            fold_pooling(self.model)
        self.weights = [self.flat] if self._chain else self._pieces
        """What an optimiser changes, in the pieces that `differentiate` gives gradients for."""

    def _bind(self) -> None:
        """Move every parameter into the flat buffer. A model may move one out, as a max-norm constraint often does."""
        for parameter, piece in zip(self._parameters, self._pieces, strict=True):
            if parameter.data_ptr() != piece.data_ptr():
                parameter.data = piece.copy_(parameter.data)

    def _compile(self, shape: tuple[int, ...]) -> bool:
        """Use the compiled layers for the whole model, or else for its wide convolutions. Return whether any is."""
        from umbel.jobs.kernels import chain, tracing, winograd  # Numba takes time and memory to load.

        try:
            steps = tracing.trace(self.model, self.arranged(torch.zeros(3, *shape)))
        except tracing.NotPlainError:
            return winograd.take_over(self.model)
        self._chain = chain.Chain(self.model, steps, None if self.job.loss == "cross-entropy" else self.loss)
        return True

    def outputs(self, x: Tensor) -> Tensor:
        """Run the model, which is in evaluation mode. Several threads may call this at once."""
        with torch.no_grad():
            return self._chain(x) if self._chain else self.model(x)

    def differentiate(
        self, x: Tensor, y: Tensor, draws: np.random.Generator | None, share: float = 1.0
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the losses, and the gradients of `share` × their mean. `draws` is None in evaluation mode."""
        if self._chain:
            return self._chain.differentiate(x, y, draws, share)
        losses = self.loss(self.model(x), y)
        gradients = torch.autograd.grad(losses.mean() * share, self._parameters, materialize_grads=True)
        self._bind()
        return losses.detach(), list(gradients)

    def _buffer_tensors(self) -> list[list[Tensor]]:
        """Look the buffers up each time, since a module may replace its own."""
        return [[getattr(module, name) for module, name in kind] for kind in self._buffers]

    def seed(self, rng: np.random.Generator) -> None:
        """Fix what dropout, noise and augmentation will draw."""
        seed = int(rng.integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.flat.is_cuda:
            torch.cuda.manual_seed(seed)

    @torch.no_grad()
    def load(self, state: Array) -> None:
        *buffers, parameters = self.layout.split(state)
        self._bind()
        if self.flat.is_cuda:
            self.flat.copy_(torch.tensor(parameters))
        else:
            self.flat.numpy()[:] = parameters
        for tensors, values in zip(self._buffer_tensors(), buffers, strict=True):
            if tensors:
                pieces = torch.tensor(values, device=self.hardware).split([tensor.numel() for tensor in tensors])
                for tensor, piece in zip(tensors, pieces, strict=True):
                    tensor.copy_(piece.view(tensor.shape))

    def state(self, less: Array | None = None) -> Array:
        """Return the state as flat bytes, or its change from the state `less`."""
        state = np.empty(self.layout.bytes, dtype=np.uint8)
        now = [torch.cat([t.reshape(-1) for t in kind]) if kind else torch.empty(0) for kind in self._buffer_tensors()]
        before: tuple[Array | int, ...] = (0, 0, 0) if less is None else self.layout.split(less)
        with np.errstate(all="ignore"):
            for part, tensor, old in zip(self.layout.split(state), (*now, self.flat), before, strict=True):
                np.subtract(tensor.detach().cpu().numpy(), old, out=part, casting="unsafe")
        return state

    def inputs(self, raw: Tensor, noise: float = 0.0) -> Tensor:
        """Turn stored samples into the model's inputs. Bytes count as [0, 1]; unscaled integers stay integers."""
        is_bytes = raw.dtype == torch.uint8
        if not (is_bytes or raw.is_floating_point() or self.job.standardise):
            return raw.to(self.hardware, torch.int64)
        x = raw.to(self.hardware).to(torch.float32, copy=True)
        if noise:
            x.add_(torch.randn_like(x), alpha=noise * (255 if is_bytes else 1))
        x = torch.addcmul(self._shift, x, self._scale, value=1 / 255 if is_bytes else 1.0, out=x)
        return self.arranged(x.permute(0, 3, 1, 2)) if x.ndim == 4 else x

    def arranged(self, x: Tensor) -> Tensor:
        if x.ndim == 4 and self.job.channels_last:
            # With one channel both orders have the same bytes, and only the strides tell PyTorch which is meant.
            return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return x.clone(memory_format=torch.contiguous_format) if x.ndim == 4 else x
