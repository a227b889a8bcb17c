"""A `flwr-datasets` source, turned into arrays with each sample's device."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from umbel.arrays import Array
from umbel.errors import InputError, suggest
from umbel.scenario import Hub


def read_hub(hub: Hub, devices: int, data_dir: Path) -> dict[str, Array]:
    os.environ.setdefault("HF_HOME", str(data_dir / "huggingface"))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    try:
        from flwr_datasets import FederatedDataset, partitioner
    except ImportError:
        raise InputError(
            "a hub source needs the extra 'datasets': pip install '.[datasets]' in umbel's folder"
        ) from None
    arguments = dict(hub.partitioner)
    name = str(arguments.pop("name", ""))
    if name not in partitioner.__all__:
        raise InputError(f"hub.partitioner.name: {name!r} is not known. {suggest(name, partitioner.__all__)}")
    kind = getattr(partitioner, name)
    if "num_partitions" in kind.__init__.__code__.co_varnames:
        arguments.setdefault("num_partitions", devices)
    print(f"Loading {hub.dataset} through flwr-datasets, which downloads the files that it lacks.", file=sys.stderr)
    try:
        source = FederatedDataset(dataset=hub.dataset, subset=hub.subset, partitioners={"train": kind(**arguments)})
        parts = [
            _columns(source.load_partition(part), hub) for part in range(source.partitioners["train"].num_partitions)
        ]
        x_test, y_test = _columns(source.load_split(hub.test_split), hub)
    except (OSError, TypeError, ValueError, KeyError) as error:
        raise InputError(f"hub: {hub.dataset} cannot be loaded: {error}") from None
    x_train, y_train = (np.concatenate([part[axis] for part in parts if len(part[1])]) for axis in (0, 1))
    owners = np.repeat(np.arange(len(parts)), [len(y) for _, y in parts])
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test, "device_train": owners}


def _columns(table: Any, hub: Hub) -> tuple[Array, Array]:
    for column in (hub.inputs, hub.labels):
        if column not in table.column_names:
            raise InputError(f"hub: there is no column {column!r}. {suggest(column, table.column_names)}")
    return np.array([np.asarray(value) for value in table[hub.inputs]]), np.array(table[hub.labels])
