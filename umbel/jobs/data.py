"""Checked samples of one split, and what everyone must agree on to feed them to a model."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel

from umbel.arrays import Array
from umbel.errors import InputError
from umbel.scenario import Job

MAX_CLASSES = 100_000
_MNIST = [0.1307], [0.3081]
_STANDARDS = {
    "mnist": _MNIST,
    "mnist-5k": _MNIST,
    "cifar10": ([0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]),
    "svhn": ([0.4377, 0.4438, 0.4728], [0.1980, 0.2010, 0.1970]),
}


class Spec(BaseModel, frozen=True):
    """How a job's inputs are scaled and shaped, and how many outputs its model has."""

    shape: tuple[int, ...]
    outputs: int
    mean: list[float]
    deviation: list[float]


@dataclass(frozen=True)
class Samples:
    """Images are N×H×W×C. Class labels are a vector of int64, and other targets a matrix of float32."""

    x: Array
    y: Array

    @classmethod
    def of(cls, source: Mapping[str, Array], split: str, job: Job) -> Self:
        for key in (f"x_{split}", f"y_{split}"):
            if key not in source:
                raise InputError(f"the data has no array {key}, only: {', '.join(source) or 'none'}")
        x, y = source[f"x_{split}"], source[f"y_{split}"]
        if not (x.ndim and y.ndim and len(x) == len(y) and x.size and y.size):
            raise InputError(f"x_{split} has shape {x.shape} and y_{split} {y.shape}; both need one row per sample")
        for key, array in ((f"x_{split}", x), (f"y_{split}", y)):
            if array.dtype.kind not in "biuf":
                raise InputError(f"{key} holds {array.dtype}, not numbers. Number the classes from 0.")
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(f"{key} holds NaN or infinity")
        return cls(_inputs(x), _targets(y, f"y_{split}", job))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input as a model gets it: images are C×H×W."""
        return (self.x.shape[3], *self.x.shape[1:3]) if self.x.ndim == 4 else self.x.shape[1:]

    @property
    def outputs(self) -> int:
        return max(int(self.y.max()) + 1, 2) if self.y.ndim == 1 else self.y.shape[1]

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.x.shape} {self.x.dtype}".encode())
        for array in (self.x, self.y):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def spec(self, job: Job, outputs: int) -> Spec:
        """Return the spec. A data set without published constants takes those of these, the server's, samples."""
        channels = self.x.shape[-1] if self.x.ndim in (2, 4) else 1
        mean, deviation = _STANDARDS.get(job.dataset or "", ([], []))
        if not job.standardise:
            mean, deviation = [0.0], [1.0]
        elif len(mean) != channels or self.x.dtype != np.uint8:
            some = self.x[:: max(1, self.x.size // 10**7)].reshape(-1, channels) / (
                255 if self.x.dtype == np.uint8 else 1
            )
            spread = some.std(axis=0, dtype=float)
            mean, deviation = some.mean(axis=0, dtype=float).tolist(), np.where(spread > 1e-12, spread, 1).tolist()
        return Spec(shape=self.shape, outputs=max(outputs, self.outputs), mean=mean, deviation=deviation)


def _inputs(x: Array) -> Array:
    if x.ndim == 1 or (x.ndim == 3 and x.dtype == np.uint8):
        return x[..., None]
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 and x.shape[1] < x.shape[3] and x.shape[3] > 4 else x


def _targets(y: Array, key: str, job: Job) -> Array:
    y = y.reshape(len(y), -1)
    if job.loss == "mse" or (job.loss != "cross-entropy" and (y.dtype.kind == "f" or y.shape[1] > 1)):
        if job.metric == "accuracy":
            raise InputError(f'{key} holds real targets, which have no accuracy. Set metric = "loss" and target_below.')
        return y.astype(np.float32)
    if y.shape[1] > 1 or y.min() < 0 or y.max() >= MAX_CLASSES or (y % 1).any():
        raise InputError(f'{key} must hold one class number from 0 per sample. For real targets, set loss = "mse".')
    return y[:, 0].astype(np.int64)
