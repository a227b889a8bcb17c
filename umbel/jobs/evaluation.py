"""Testing a model on the server."""

import math
from concurrent.futures import Executor

import torch
from torch import Tensor

from umbel.arrays import Array
from umbel.errors import InputError, suggest
from umbel.inputs.code import find, is_reference
from umbel.jobs.data import Samples
from umbel.jobs.network import Network

BATCH_VALUES = 400_000
"""Batches have a fixed size, so the result does not depend on how many threads share them."""
LARGE_PARAMETERS = 10**7


def evaluate(network: Network, samples: Samples, which: Array, pool: Executor) -> tuple[float | None, float, float]:
    """Return the accuracy (None for real targets), the loss, and the job's own metric."""
    metric = network.job.metric
    network.model.eval()
    if metric not in ("accuracy", "loss") and not is_reference(metric):
        raise InputError(f"metric: {metric!r} is not known. {suggest(metric, ['accuracy', 'loss'])}")

    def forward(batch: Array) -> Tensor:
        return network.outputs(network.inputs(torch.from_numpy(samples.x[batch])))

    size = _batch_size(network)
    parts = [which[start : start + size] for start in range(0, len(which), size)]
    outputs = torch.cat(list((map if network.flat.is_cuda else pool.map)(forward, parts))).cpu()
    targets = torch.from_numpy(samples.y[which])
    loss, accuracy = network.loss(outputs, targets).double().mean().item(), None
    if targets.ndim == 1:
        scores = outputs.reshape(len(targets), -1)
        chosen = scores.argmax(dim=1) if scores.shape[1] > 1 else scores[:, 0] > 0
        accuracy = int((chosen == targets).sum()) / len(targets)
    value = {"accuracy": accuracy, "loss": loss}[metric] if not is_reference(metric) else find(metric)(outputs, targets)
    return accuracy, loss, math.nan if value is None else float(value)


def _batch_size(network: Network) -> int:
    size = min(max(BATCH_VALUES // network.input_values, 8), 500)
    if network.compiled and size > 32:  # Its loops are fastest on whole vectors. Deep models need the memory.
        return 32 if network.layout.parameters > LARGE_PARAMETERS else size - size % 32
    return size * (8 if network.flat.is_cuda else 1)
