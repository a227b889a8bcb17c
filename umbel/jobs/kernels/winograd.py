"""Wide 3×3 convolutions with a quarter of the multiplications: Winograd's F(4×4, 3×3) (Lavin and Gray, CVPR 2016).

A 4×4 tile of the output is Aᵀ·[Σ_channels (G·w·Gᵀ) ⊙ (Bᵀ·d·B)]·A, for the kernel w and the 6×6 tile d of the input.
The sum over channels is a matrix product for each of the 36 entries. The gradients take the same maps, transposed.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

from umbel.arrays import Array
from umbel.jobs.kernels.tiles import Tiling, transform

FEWEST_CHANNELS = 64
TILES_PER_PASS = 512
POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
"""Where the polynomials are evaluated, besides infinity. The error is then that of a direct convolution."""


def _evaluation(terms: int) -> Array:
    """Return the matrix that takes a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


class _Map:
    def __init__(self, matrix: Array, offset: int) -> None:
        square = np.pad(matrix, ((0, 0), (0, 6 - matrix.shape[1]))).astype(np.float32)
        self._there, self._back = (Tiling(tuple(map(tuple, m)), matrix.shape[1], offset) for m in (square, square.T))

    def planes(self, images: Tensor) -> Tensor:
        planes = torch.empty(36, len(images) * _tiles(images), images.shape[3])
        transform(images.numpy(), planes.numpy(), self._there, False)
        return planes

    def add_transposed(self, planes: Tensor, images: Tensor) -> None:
        transform(images.numpy(), planes.numpy(), self._back, True)


_INPUT = _Map(np.linalg.inv(_evaluation(6)).T.round(12), -1)  # Bᵀ
_KERNEL = _Map(_evaluation(3), 0)  # G
_OUTPUT = _Map(_evaluation(4), 0)  # A


def take_over(model: nn.Module) -> bool:
    """Give the method to every layer of `model` that gains by it. Return whether there is one."""
    layers = [layer for layer in model.modules() if _suits(layer) and torch.backends.mkldnn.is_available()]
    for layer in layers:
        layer.forward = partial(_forward, layer)
    return bool(layers)


def _suits(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and "forward" not in vars(layer)
        and min(layer.in_channels, layer.out_channels) >= FEWEST_CHANNELS
        and (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and (layer.padding in ((1, 1), "same") and layer.padding_mode == "zeros")
    )


def _forward(layer: Any, x: Tensor) -> Tensor:
    plain = x.ndim == 4 and x.dtype == torch.float32 and x.shape[1] == layer.in_channels
    if not plain or torch.is_autocast_enabled("cpu") or not _pays(x.permute(0, 2, 3, 1), layer.out_channels):
        return nn.Conv2d.forward(layer, x)
    return _Convolution.apply(x, layer.weight, layer.bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        images, kernels = _last(x), _KERNEL.planes(_last(weight))
        context.kernels = kernels
        y = torch.empty(len(x), len(weight), *x.shape[2:], memory_format=torch.channels_last)
        y.permute(0, 2, 3, 1)[:] = 0 if bias is None else bias
        for part in _parts(images):
            _OUTPUT.add_transposed(_products(_INPUT.planes(images[part]), kernels), _last(y)[part])
        return y

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        wanted = context.needs_input_grad
        bias_gradient = g.sum((0, 2, 3)) if wanted[2] else None
        if torch.is_grad_enabled():  # The gradient is itself being differentiated.
            from_input = conv2d_input(x.shape, weight, g, padding=1)
            return from_input, conv2d_weight(x, weight.shape, g, padding=1), bias_gradient
        images, outputs = _last(x), _last(g)
        totals = (
            torch.zeros_like(images),
            torch.zeros_like(weight.permute(0, 2, 3, 1), memory_format=torch.contiguous_format),
        )
        for part in _parts(images):
            planes = _OUTPUT.planes(outputs[part])
            if wanted[0]:
                _INPUT.add_transposed(_products(planes, context.kernels.mT), totals[0][part])
            if wanted[1]:
                _KERNEL.add_transposed(_products(planes.mT, _INPUT.planes(images[part]).mT), totals[1])
        return totals[0].permute(0, 3, 1, 2), totals[1].permute(0, 3, 1, 2), bias_gradient


def _last(x: Tensor) -> Tensor:
    return x.detach().permute(0, 2, 3, 1).contiguous()


def _tiles(images: Tensor) -> int:
    return math.ceil(images.shape[1] / 4) * math.ceil(images.shape[2] / 4)


def _pays(images: Tensor, channels: int) -> bool:
    """Not if the tiles are mostly padding, or so few that transforming the kernels costs more than is saved."""
    return math.prod(images.shape[1:3]) >= 12 * _tiles(images) and len(images) * _tiles(images) >= max(64, channels / 4)


def _parts(images: Tensor) -> list[slice]:
    size = math.ceil(len(images) / math.ceil(len(images) * _tiles(images) / TILES_PER_PASS))
    return [slice(start, start + size) for start in range(0, len(images), size)]


def _products(left: Tensor, right: Tensor) -> Tensor:
    """Return each left·rightᵀ. `torch.bmm` would go to MKL, which on AMD processors has half of oneDNN's speed."""
    linear = torch.ops.mkldnn._linear_pointwise.default
    return torch.stack([linear(one, other, None, "none", [], "") for one, other in zip(left, right, strict=True)])
