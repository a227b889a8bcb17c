"""Local training, and the gradient probe."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from umbel.arrays import Array
from umbel.jobs.augment import AUGMENTATIONS
from umbel.jobs.network import Network, named_function
from umbel.scenario import Job

SLAB_VALUES = 400_000
"""Inputs are scaled in slabs of about this many values, which stay in the processor's cache."""
PROBE_BATCH = 512

Fetch = Callable[[Array], tuple[Tensor, Tensor]]
"""From places within a device's samples to their inputs and targets."""
Update = Callable[[list[Tensor], list[Tensor]], Any]
"""Takes the parameters and their gradients."""


class Losses(NamedTuple):
    loss: float
    loss_drop: float
    loss_rms: float


def learning_rate(job: Job, rounds_done: int) -> float:
    schedule = job.schedule
    if schedule.kind == "step":
        return job.learning_rate * schedule.factor ** (rounds_done // schedule.rounds)
    if schedule.kind == "cosine":
        return job.learning_rate * (0.01 + 0.99 * (1 + math.cos(math.pi * min(rounds_done / schedule.rounds, 1))) / 2)
    return job.learning_rate


def batches(held: int, samples: int, batch_size: int, rng: np.random.Generator) -> list[Array]:
    """Return the places of each batch. Whole passes are ordinary epochs; any other amount runs on across passes."""
    passes = [rng.permutation(held) for _ in range(math.ceil(samples / held))]
    runs = passes if samples % held == 0 else [np.concatenate(passes)[:samples]]
    size = min(batch_size, held)
    return [run[start : start + size] for run in runs for start in range(0, len(run), size)]


class Trainer:
    """One per job and process, reused by every task."""

    def __init__(self, network: Network) -> None:
        self.network, job = network, network.job
        self._augmentations = [named_function(name, AUGMENTATIONS, "augment") for name in job.augment]
        self._norms = [m for m in network.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        self._plain = job.optimiser.kind == "sgd" and not (job.optimiser.momentum or job.optimiser.weight_decay)
        self._mu = job.aggregator.mu if job.aggregator.kind == "fedprox" else 0.0
        self._start: list[Tensor] = []

    def train(self, fetch: Fetch, held: int, samples: int, rate: float, rng: np.random.Generator) -> Losses:
        """Train the loaded model on `samples` of the device's `held` samples."""
        network, job = self.network, self.network.job
        network.model.train()
        if self._mu:
            self._start = [weight.clone() for weight in network.weights]
        update = self._optimiser(rate)
        plan = batches(held, samples, held if job.batch_size == "full" else job.batch_size, rng)
        losses = [self._step(update, x, y, rng) for x, y in self._feed(fetch, plan)]
        return _summarise(losses, math.ceil(held / len(plan[0])))

    def probe(self, fetch: Fetch, held: int) -> tuple[float, float]:
        """Return the norm of the mean gradient, and the mean loss, with dropout off."""
        network = self.network
        network.model.eval()
        total, loss = torch.zeros_like(network.flat), 0.0
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN refuses a recurrent layer's gradient outside training.
            for start in range(0, held, PROBE_BATCH):
                x, y = fetch(np.arange(start, min(start + PROBE_BATCH, held)))
                losses, gradients = network.differentiate(x, y, None, len(y) / held)
                total += torch.cat([gradient.reshape(-1) for gradient in gradients])
                loss += (losses.mean() * (len(y) / held)).item()
        return total.norm().item(), loss

    def _feed(self, fetch: Fetch, plan: list[Array]) -> Iterator[tuple[Tensor, Tensor]]:
        values = self.network.input_values * len(plan[0])
        per_slab = max(1, SLAB_VALUES * (50 if self.network.flat.is_cuda else 1) // values)
        for first in range(0, len(plan), per_slab):
            slab = plan[first : first + per_slab]
            sizes, (inputs, targets) = list(map(len, slab)), fetch(np.concatenate(slab))
            for x, y in zip(inputs.split(sizes), targets.split(sizes), strict=True):
                for augment in self._augmentations:
                    x = self.network.arranged(augment(x))
                yield x, y

    def _optimiser(self, rate: float) -> Update:
        if self._plain:
            return partial(torch._foreach_add_, alpha=-rate)
        settings = self.network.job.optimiser
        kind = {
            "sgd": partial(torch.optim.SGD, momentum=settings.momentum),
            "adam": torch.optim.Adam,
            "adamw": torch.optim.AdamW,
        }
        optimiser = kind[settings.kind](self.network.weights, rate, weight_decay=settings.weight_decay, foreach=True)  # type: ignore[operator]

        def update(parameters: list[Tensor], gradients: list[Tensor]) -> None:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            optimiser.step()
            optimiser.zero_grad()

        return update

    def _step(self, update: Update, x: Tensor, y: Tensor, rng: np.random.Generator) -> Tensor:
        if self._norms and self._norms[0].training != (len(y) > 1):  # One sample has no batch statistics.
            for norm in self._norms:
                norm.train(len(y) > 1)
        weights, (losses, gradients) = self.network.weights, self.network.differentiate(x, y, rng)
        if self._mu:  # FedProx adds (μ/2)·‖w − w₀‖² to the loss.
            gradients = list(torch._foreach_add(gradients, torch._foreach_sub(weights, self._start), alpha=self._mu))
        update(weights, gradients)
        return losses


def _summarise(losses: list[Tensor], first_pass: int) -> Losses:
    sizes = np.array([batch.numel() for batch in losses])
    values = torch.cat([batch.reshape(-1) for batch in losses]).cpu().numpy().astype(float)
    starts, quarter = np.cumsum(sizes) - sizes, max(1, len(sizes) // 4)
    with np.errstate(all="ignore"):
        sums, squares = np.add.reduceat(values, starts), (np.add.reduceat(values**2, starts) / sizes)[:first_pass]
        drop = sums[:quarter].sum() / sizes[:quarter].sum() - sums[-quarter:].sum() / sizes[-quarter:].sum()
        weights = 0.8 ** np.arange(len(squares))[::-1] * np.where(np.arange(len(squares)) > 0, 0.2, 1.0)
        return Losses(float(values.mean()), float(drop), float(np.sqrt((weights * squares).sum())))
