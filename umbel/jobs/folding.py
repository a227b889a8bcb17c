"""A faster form, on the CPU, of a narrow convolution that is followed by 2×2 max pooling.

Vector units hold 8 or 16 channels, so a narrower layer leaves most of them idle. The four outputs that one pooling
window compares are instead computed as the channels of a single convolution of stride 2, whose kernels are the
original ones shifted by 0 or 1 pixel. The parameters and the function stay the same.
"""

from torch import Tensor, nn
from torch.nn import functional

LANES = 8


class FoldedConvolution(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self.padding = convolution.weight, convolution.bias, convolution.padding

    def forward(self, x: Tensor) -> Tensor:
        channels, inputs, height, width = self.weight.shape
        padded = functional.pad(self.weight, (1, 1, 1, 1, 0, 0, 0, LANES - channels))
        shifted = padded.unfold(2, height + 1, 1).unfold(3, width + 1, 1).permute(2, 3, 0, 4, 5, 1)
        kernels = shifted.reshape(4 * LANES, height + 1, width + 1, inputs).permute(0, 3, 1, 2)
        y = functional.conv2d(x, kernels, None, 2, self.padding).permute(0, 2, 3, 1)
        windows = y.reshape(len(y), -1, 4, LANES).permute(0, 3, 1, 2)
        pooled = functional.max_pool2d(windows, (1, 4)).permute(0, 2, 3, 1).view(*y.shape[:3], LANES)[..., :channels]
        return (pooled.contiguous() if self.bias is None else pooled + self.bias).permute(0, 3, 1, 2)


def foldable(model: nn.Module) -> list[tuple[nn.Sequential, int, int]]:
    """Return the block and the two places of every such pair, with or without a ReLU between them."""
    pairs = []
    for block in (module for module in model.modules() if type(module) is nn.Sequential):
        for place, layer in enumerate(block):
            after = place + 1 + (place + 1 < len(block) and type(block[place + 1]) is nn.ReLU)
            if after < len(block) and _is_narrow(layer) and _halves(block[after]):
                pairs.append((block, place, after))
    return pairs


def fold_pooling(model: nn.Module) -> None:
    for block, place, after in foldable(model):
        block[place], block[after] = FoldedConvolution(block[place]), nn.Identity()  # type: ignore[arg-type]


def _is_narrow(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.out_channels <= LANES
        and (layer.stride, layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
        and isinstance(layer.padding, tuple)
        and isinstance(layer.weight, nn.Parameter)
    )


def _halves(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.MaxPool2d
        and all(size in (2, (2, 2)) for size in (layer.kernel_size, layer.stride))
        and (layer.padding, layer.dilation, layer.ceil_mode, layer.return_indices) == (0, 1, False, False)
    )
