"""Requests and replies as Flower records. A model is one array, however many tensors it has."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import flwr.app as flower
import numpy as np
from pydantic import ConfigDict, TypeAdapter

from umbel.arrays import Array
from umbel.client.messages import Reply

_REPLIES = TypeAdapter(list[Reply], config=ConfigDict(arbitrary_types_allowed=True))


def record(arrays: Mapping[str, Array]) -> flower.ArrayRecord:
    """Wrap flat bytes without copying them. Ray passes NumPy arrays through shared memory, but copies `bytes`."""
    wrapped = flower.ArrayRecord()
    for name, array in arrays.items():
        wrapped[name] = flower.Array("uint8", (array.size,), "umbel.bytes", b"")
        wrapped[name].data = array  # type: ignore[assignment]
    return wrapped


def pack(fields: Mapping[str, Any], arrays: flower.ArrayRecord | None = None) -> flower.RecordDict:
    return flower.RecordDict(
        {"fields": flower.ConfigRecord({"json": json.dumps(fields)}), "arrays": arrays or record({})}
    )


def take(content: flower.RecordDict) -> tuple[dict[str, Any], dict[str, Array]]:
    """Unpack a record and empty it. Flower and Ray hold on to old messages, which would keep their models in memory."""
    arrays = {
        name: np.frombuffer(array.data, dtype=np.uint8) for name, array in content.array_records["arrays"].items()
    }
    fields = json.loads(str(content.config_records["fields"]["json"]))
    content.clear()
    return fields, arrays


def pack_replies(replies: Sequence[Reply]) -> flower.RecordDict:
    fields = [{key: value for key, value in vars(reply).items() if key != "payload"} for reply in replies]
    return pack({"replies": fields}, record({str(place): reply.payload for place, reply in enumerate(replies)}))


def unpack_replies(fields: dict[str, Any], arrays: dict[str, Array]) -> list[Reply]:
    """Raise `KeyError`, `TypeError` or `ValueError` if these are not replies."""
    replies = _REPLIES.validate_python(fields["replies"])
    return [replace(reply, payload=arrays[str(place)]) for place, reply in enumerate(replies)]
