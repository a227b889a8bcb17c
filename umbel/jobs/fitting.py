"""Trying a job's model before the run, to learn how it takes its samples and gives its predictions."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from umbel.arrays import Array, stream
from umbel.errors import InputError
from umbel.inputs.code import is_reference
from umbel.jobs.cycles import training_cycles
from umbel.jobs.data import Samples, Spec
from umbel.jobs.evaluation import evaluate
from umbel.jobs.lookups import looks_up
from umbel.jobs.network import Network
from umbel.jobs.outputs import NoPredictionsError, predictions
from umbel.jobs.paths import Mode, Path
from umbel.jobs.shortcuts import usual_batch
from umbel.jobs.training import train
from umbel.jobs.weights import MovedError, ReshapedError
from umbel.scenario import Job, Scenario

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Select", "Slice", "Reshape", "Clone", "ToCopy", "Permute", "Transpose")


def fit(job: Job, scenario: Scenario, test: Samples, outputs: int) -> Network:
    """Return the untrained network, under the first reading of the samples that it can be trained and tested on."""
    errors = []
    for spec in _readings(job, scenario, test, outputs):
        try:
            network = _tried(job, spec, scenario, test)
        except Exception as error:
            errors.append(error)
            continue
        if not spec.scaled and job.partition.kind == "feature-noise":
            raise InputError("its inputs are ids, to which the partition feature-noise can add no noise")
        network.spec = _read_outputs(network, test).but(frozen_magnitude=network.frozen_magnitude)
        network.find_shortcuts(scenario.threads)
        return network
    raise errors[0]


def count_cycles(network: Network, test: Samples) -> float:
    return training_cycles(network, *_fetch(network, test, np.arange(usual_batch(network.job))))


def _fetch(network: Network, test: Samples, places: Array) -> tuple[Tensor, Tensor]:
    rows = places % len(test.y)
    return network.feeder.inputs(torch.from_numpy(test.x[rows])), network.feeder.targets(test.y[rows])


def _readings(job: Job, scenario: Scenario, test: Samples, outputs: int) -> Iterator[Spec]:
    spec = test.spec(job, outputs)
    if spec.scaled and job.layout == "auto" and _may_be_ids(job, test) and _takes_ids(job, scenario, test, outputs):
        spec = test.ids_spec(outputs)
    yield spec
    if spec.label_shape and job.loss != "cross-entropy" and job.metric != "accuracy":
        yield spec.but(label_shape=None, outputs=test.y.shape[1])  # Whole numbers, for a loss that wants real ones.


def _may_be_ids(job: Job, test: Samples) -> bool:
    x = test.given[0]
    if not is_reference(job.model) or x.ndim > 3 or (x.ndim == 3 and x.dtype == np.uint8 and job.standardise):
        return False
    return bool((x[:1000] % 1 == 0).all(axis=tuple(range(max(x.ndim - 1, 1)))).any())


def _takes_ids(job: Job, scenario: Scenario, test: Samples, outputs: int) -> bool:
    try:
        network = Network(job, test.ids_spec(outputs), scenario)
    except RuntimeError:  # A lazy layer that wants real numbers.
        return False
    x = _fetch(network, test, np.arange(2))[0]
    return network.do_by(None, lambda _: looks_up(network.model, x), network.initial, 0, Mode.TEST)


def _tried(job: Job, spec: Spec, scenario: Scenario, test: Samples) -> Network:
    """Take a step and a test. Where the model shows what else it needs, try again with that."""
    network = Network(job, spec, scenario, tests=True)
    try:
        rng = stream(scenario.seed, "trial")
        train(network, network.initial, lambda places: _fetch(network, test, places), 2, 4, job.learning_rate, rng)
        evaluate(network, network.initial, test, np.arange(min(len(test.y), 8)), None)
    except ReshapedError:
        if spec.lazy:
            raise
        return _tried(job, spec.but(lazy=True), scenario, test)
    except MovedError as error:
        return _tried(job, spec.but(moving=(*spec.moving, *error.names)), scenario, test)
    except RuntimeError:
        if (dtype := str(network.parameter_dtypes[0]).removeprefix("torch.")) == spec.dtype:
            raise
        return _tried(job, spec.but(dtype=dtype), scenario, test)
    return network


def _read_outputs(network: Network, test: Samples) -> Spec:
    """Settle what the shape of the predictions leaves open, from how they were computed."""
    spec, (x, y) = network.spec, _fetch(network, test, np.arange(2))

    def read(_: Path) -> Spec:
        outputs = network.model(x.contiguous())
        first, last = (predictions(outputs, y, spec.but(classes_last=flag)) for flag in (False, True))
        if first.shape[1] == 1:
            return spec.but(probabilities=_is_sigmoid(first))
        if first.stride() == last.stride():
            return spec
        return spec.but(classes_last=_focus(network, last) > _focus(network, first))

    try:
        return spec if spec.label_shape is None else network.do_by(None, read, network.initial, 0, Mode.TRAIN)
    except NoPredictionsError:  # The job has a loss and a metric of its own.
        return spec


def _is_sigmoid(output: Tensor) -> bool:
    node = output.grad_fn
    while node and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


def _focus(network: Network, scores: Tensor) -> float:
    """Return how much the first class's scores depend on the first row of a weight that has a row per class."""
    rowed = [p for p in network.weights.parameters if p.shape[:1] == scores.shape[1:2]]
    found = torch.autograd.grad(scores[:, 0].sum(), rowed, retain_graph=True, allow_unused=True) if rowed else ()
    rows = (g.to_dense().reshape(len(g), -1).double().square().sum(dim=1) for g in found if g is not None)
    return max((float(row[0] / row.sum()) for row in rows if row.sum() > 0), default=0.0)
