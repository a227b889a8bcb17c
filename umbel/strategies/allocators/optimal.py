"""The exact optimum of frequency, power and block for given assignments."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.optimize import linear_sum_assignment

from umbel.arrays import Array
from umbel.strategies import Allocation, Allocator, Work
from umbel.strategies.allocators.groups import Groups
from umbel.strategies.allocators.interior import least_energy_power_w

ROOM = 1e-6
"""The shortest round is stretched by this share, since the solver needs an interior to move in."""


@dataclass
class Optimal(Allocator):
    """The least energy that meets the plan's deadline, or else `slack` times the shortest possible round."""

    slack: Annotated[float, Field(ge=1, le=1000)] = 1.0

    def allocate(self, work: Work) -> Allocation:
        block = _fastest_blocks(work)
        groups = Groups.of(work, interference_w=work.interference_w(block) if work.link.blocks else 0.0)
        least_s = groups.shortest_s()
        wanted_s = least_s * (work.slack or self.slack) if work.deadline_s is None else work.deadline_s
        deadline_s = max(wanted_s, least_s * (1 + ROOM))
        if work.link.blocks and (work.block < 0).any():
            block = _cheapest_blocks(work, deadline_s)
            groups = Groups.of(work, interference_w=work.interference_w(block))
        settings = np.empty((2, len(block)))
        *values, solved = _settings(groups, deadline_s)
        settings[:, groups.task[groups.real]] = np.array(values)[:, groups.real]
        failed_bands = len(set(work.band[groups.task[~solved, 0]].tolist()))
        return Allocation(settings[0], settings[1], block, len(set(work.band.tolist())), failed_bands)


def _settings(groups: Groups, deadline_s: float) -> tuple[Array, Array, Array]:
    """Return frequencies, powers and which rows were solved. Any other row gets powers that just meet the deadline."""
    power_w, solved = least_energy_power_w(groups, deadline_s)
    if not solved.all():
        power_w = np.where(solved[:, None], power_w, groups.least_power_w(deadline_s))
    compute_s = np.maximum(deadline_s - groups.download_s - groups.air_s(groups.upload_s(power_w)), 1e-200)
    return np.clip(groups.cycles / compute_s, groups.min_cpu_hz, groups.max_cpu_hz), power_w, solved


def _pairings(work: Work) -> tuple[Array, Array, Groups]:
    """Return the tasks that need a block, as many of the quietest blocks, and a row for each pair of them."""
    tasks = np.flatnonzero(work.block < 0)
    blocks = work.free_blocks[np.argsort(work.interference_w(work.free_blocks), kind="stable")[: len(tasks)]]
    return (
        tasks,
        blocks,
        Groups.of(work, np.repeat(tasks, len(tasks)), np.tile(work.interference_w(blocks), len(tasks))),
    )


def _fastest_blocks(work: Work) -> Array:
    """Give each block, the noisiest first, to the waiting task that ends soonest on it. That minimises the last end."""
    block = work.block.copy()
    if work.link.blocks and (block < 0).any():
        tasks, blocks, pairs = _pairings(work)
        end_s = pairs.flat_out_s().reshape(len(tasks), -1)
        for place in reversed(range(len(blocks))):
            chosen = np.argmin(end_s[:, place])
            block[tasks[chosen]], end_s[chosen] = blocks[place], np.inf
    return block


def _cheapest_blocks(work: Work, deadline_s: float) -> Array:
    tasks, blocks, pairs = _pairings(work)
    in_time = pairs.flat_out_s() <= deadline_s / (1 + ROOM / 2)
    pairs = pairs.rows(in_time)
    cpu_hz, power_w, _ = _settings(pairs, deadline_s)
    energy_j = np.full(len(in_time), np.inf)
    energy_j[in_time] = (pairs.capacitance * pairs.cycles * cpu_hz**2 + power_w * pairs.upload_s(power_w))[:, 0]
    block = work.block.copy()
    block[tasks] = blocks[linear_sum_assignment(energy_j.reshape(len(tasks), -1))[1]]
    return block
