"""What a device remembers between rounds, kept on disk by (job, device, round) so that it outlives a kill."""

from pathlib import Path

import numpy as np

from umbel.arrays import Array
from umbel.errors import RunError
from umbel.files import replacing


class Memory:
    def __init__(self, root: Path, job: str, device: int) -> None:
        self._folder = root / job / str(device)

    def recall(self, round_: int) -> Array:
        file = self._folder / f"{round_}.npy"
        if not file.exists():
            raise RunError(
                f"the error feedback in {file} is missing. In a simulation every worker must see this folder."
            )
        return np.load(file)

    def keep(self, round_: int, values: Array, since: int) -> None:
        """Store `values`. The round `since` stays too, in case the server never takes this round's update."""
        with replacing(self._folder / f"{round_}.npy") as stream:
            np.save(stream, values)
        for file in self._folder.iterdir():
            if file.name not in (f"{round_}.npy", f"{since}.npy"):
                file.unlink()
