"""Six made-up weather stations learn the dew point from temperature and humidity."""

import numpy as np
from torch import nn
from torch.nn import functional

READINGS = {"roof": 300, "yard": 150, "cellar": 600, "barn": 200, "field": 450, "pond": 250}


def load():
    rng = np.random.default_rng(0)
    station = np.repeat(np.arange(len(READINGS)), list(READINGS.values()))
    x_train, y_train = _readings(station, rng)
    x_test, y_test = _readings(rng.choice(station, 500), rng)
    names = np.array(list(READINGS))[station]
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test, "station": names}


def _readings(station, rng):
    """Each station has its own climate. The dew point follows Magnus's formula."""
    celsius, humidity = rng.normal(5 + 4 * station, 5), rng.uniform(0.3, 1, len(station))
    gamma = np.log(humidity) + 17.62 * celsius / (243.12 + celsius)
    return np.column_stack([celsius, humidity]), 243.12 * gamma / (17.62 - gamma)


def model(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 32), nn.Tanh(), nn.Linear(32, outputs))


def huber(outputs, targets):
    return functional.huber_loss(outputs, targets, reduction="none").mean(dim=1)


def mean_error(outputs, targets):
    return (outputs - targets).abs().mean()
