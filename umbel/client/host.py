"""The devices of one process: all of a simulation's, or a deployed node's one."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from umbel.arrays import Array
from umbel.client.messages import Holding, Order, Reply, Setup
from umbel.client.shards import Shards
from umbel.errors import InputError, about
from umbel.machine import settle_memory

if TYPE_CHECKING:
    from umbel.client.device import Devices


class Host:
    """Keeps data and models from one request to the next."""

    def __init__(self) -> None:
        self._setup: Setup | None = None
        self._shards: dict[str, Shards | None] = {}
        self._devices: dict[str, Devices] = {}

    def join(self, setup: Setup, make: bool = False) -> dict[str, Holding]:
        """Tell what data there is. With `make`, a source is converted or downloaded if need be."""
        found = {job.name: self._open(setup, job.name, make) for job in setup.scenario.jobs}
        return {name: shards.holding() for name, shards in found.items() if shards}

    def serve(self, setup: Setup, orders: Sequence[Order], states: Mapping[str, Array]) -> list[Reply]:
        from umbel.client.device import Devices  # Joining needs no PyTorch, which takes seconds to import.

        for name in {order.job for order in orders}:
            shards = self._open(setup, name, False)
            if name not in self._devices:
                if shards is None or shards.digest != setup.digests[name]:
                    raise InputError(f"jobs.{name}: the data in {setup.data_dir} differs from what the run began with")
                self._devices[name] = Devices(setup, name, shards)
                settle_memory()
        return [self._devices[order.job].serve(order, states[order.job]) for order in orders]

    def _open(self, setup: Setup, name: str, make: bool) -> Shards | None:
        if setup is not self._setup and setup != self._setup:
            self._shards, self._devices = {}, {}
        self._setup = setup
        if name not in self._shards:
            job = setup.scenario.job(name)
            with about(f"jobs.{name}.dataset"):
                owned = setup.deployed
                shards = (
                    Shards.owned(job, setup.data_dir)
                    if owned
                    else Shards.dealt(setup.scenario, job, setup.data_dir, make)
                )
            self._shards[name] = shards
        return self._shards[name]
