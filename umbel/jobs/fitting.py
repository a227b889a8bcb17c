"""Trying a job's model before the run, and finding the fastest way to compute it that gives the same."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from umbel.arrays import Array, stream
from umbel.jobs.data import Samples, Spec
from umbel.jobs.folding import foldable
from umbel.jobs.models import training_cycles
from umbel.jobs.network import Network, choose_hardware
from umbel.jobs.training import Trainer
from umbel.scenario import Job, Scenario


def fit(job: Job, spec: Spec, scenario: Scenario, test: Samples) -> tuple[Job, Network]:
    """Take a trial step. Return the job with what depends on the model filled in, and its untrained network."""
    hardware = choose_hardware(scenario)

    def build(**changes: bool) -> Network:
        return Network(job.model_copy(update=changes), spec, scenario.seed, hardware)

    def fetch(places: Array) -> tuple[Tensor, Tensor]:
        x, y = (torch.from_numpy(part[places % len(part)]) for part in (test.x, test.y))
        return written.inputs(x), y.to(hardware)

    written = build(fold_pooling=False, compiled_layers=False)
    initial = written.state()
    try:
        Trainer(written).train(fetch, 2, 2, job.learning_rate, stream(scenario.seed, "trial"))
    except RuntimeError:
        if job.channels_last and len(spec.shape) == 3:  # Tensor.view, for one, refuses that order.
            return fit(job.model_copy(update={"channels_last": False}), spec, scenario, test)
        raise
    written.load(initial)
    x, y = fetch(np.arange(2))
    job = job.model_copy(update={"cycles_per_sample": job.cycles_per_sample or training_cycles(written.model, x[:1])})
    if hardware.type != "cpu":
        return job, written
    network = build(fold_pooling=False) if job.compiled_layers and scenario.threads == 1 else written
    network = network if network.compiled and _same(network, written, x, y) else written
    job = job.model_copy(update={"compiled_layers": network.compiled})
    if job.fold_pooling and foldable(written.model):
        with suppress(RuntimeError, AttributeError):  # A model that reaches into its own blocks may fail.
            if _same(folded := build(), written, x, y):
                return job, folded
        job = job.model_copy(update={"fold_pooling": False})
    return job, network


def _same(faster: Network, written: Network, x: Tensor, y: Tensor) -> bool:
    """Compare outputs and gradients, with dropout off."""
    found = []
    for network in (faster, written):
        network.model.eval()
        gradients = network.differentiate(x, y, None)[1]
        found.append([network.outputs(x), torch.cat([gradient.reshape(-1) for gradient in gradients])])
    return all((new - old).norm() <= 1e-3 * old.norm() + 1e-6 for new, old in zip(*found, strict=True))
