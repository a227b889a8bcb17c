import enum
import json
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from umbel.state import UnsavableError, freeze, restore


class Mood(enum.Enum):
    CALM = 1


class Pair(NamedTuple):
    left: int
    right: float


@dataclass
class Arm:
    pulls: int


class Owner:
    def __init__(self):
        self.rank = lambda value: -value
        self.tables = defaultdict(lambda: np.zeros(2))


def test_ordinary_state_comes_back_whole():
    old, new = Owner(), Owner()
    old.tables["a"] += 1
    old.plain = [
        None,
        2**70,
        float("inf"),
        {(1, "a"): {2}},
        Counter(a=2),
        Mood.CALM,
        Pair(1, 2.0),
        Arm(3),
        np.float32(0.1),
    ]
    old.recent, old.alias = deque([1, 2], maxlen=2), old.plain[-2]
    old.generators = np.random.default_rng(1), random.Random(1)
    tree, arrays = freeze(old)
    restore(new, json.loads(json.dumps(tree)), arrays)
    assert new.plain == old.plain and list(map(type, new.plain)) == list(map(type, old.plain))
    assert new.alias is new.plain[-2] and new.recent.maxlen == 2 and new.rank(1) == -1
    assert (list(new.tables["a"]), list(new.tables["b"])) == ([1, 1], [0, 0])
    assert [source.random() for source in new.generators] == [source.random() for source in old.generators]


def test_a_stored_name_is_never_imported_or_called():
    with pytest.raises(UnsavableError, match="system"):
        restore(Owner(), {"id": 0, "class": ["os", "system"], "attributes": {}}, {})
