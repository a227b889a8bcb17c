"""The checkpoint: one safetensors file, replaced atomically, with all but the arrays as JSON in its header."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.numpy

from umbel.arrays import Array
from umbel.errors import InputError
from umbel.files import write
from umbel.inputs.differences import differences
from umbel.scenario import Scenario
from umbel.state import UnsavableError, freeze, restore

FORMAT = 1
FILE = Path("checkpoint", "state.safetensors")
MAY_CHANGE = ("max_rounds", "reply_timeout_s")


def save(folder: Path, facts: dict[str, Any], parts: Mapping[str, Any]) -> str | None:
    """Write the checkpoint. If a plug-in's state cannot be saved, write and return the reason instead."""
    header: dict[str, Any] = {"format": FORMAT, "facts": facts, "parts": {}}
    arrays: dict[str, Array] = {}
    try:
        for name, part in parts.items():
            header["parts"][name], own = freeze(part)
            arrays |= {f"{name}/{key}": array for key, array in own.items()}
    except UnsavableError as error:
        header, arrays = {"format": FORMAT, "unsavable": str(error)}, {}
    write(folder / FILE, safetensors.numpy.save(arrays, {"umbel": json.dumps(header)}))
    return header.get("unsavable")


@dataclass(frozen=True)
class Checkpoint:
    facts: dict[str, Any]
    parts: dict[str, Any]
    arrays: dict[str, Array]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return None if no run got as far as its first checkpoint here."""
        file = folder / FILE
        if not file.exists():
            if any(path.name != FILE.parent.name for path in folder.glob("*")):
                raise InputError(f"{folder} has no checkpoint to resume from")
            return None
        try:
            with safetensors.safe_open(file, "np") as stored:
                header = json.loads(stored.metadata()["umbel"])
                arrays = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{file} is damaged: {error}") from None
        if header["format"] != FORMAT:
            raise InputError(f"{file} has format {header['format']}, and this umbel reads format {FORMAT}")
        if "unsavable" in header:
            raise InputError(f"{folder} cannot be resumed: {header['unsavable']}")
        return cls(header["facts"], header["parts"], arrays)

    def migrated(self, scenario: Scenario) -> Scenario:
        """Return the scenario to go on with. A run begun in format 1 keeps that format's arithmetic."""
        if self.facts["scenario"]["format"] > 1:
            return scenario
        jobs = [job.model_copy(update={"compiled_layers": False}) for job in scenario.jobs]
        return scenario.model_copy(update={"jobs": jobs})

    def check_same(self, scenario: dict[str, Any], data: dict[str, Any]) -> None:
        stored = Scenario.model_validate(self.facts["scenario"]).plain()
        changes = [c for c in differences(stored, scenario) if c[0] not in MAY_CHANGE]
        changes += differences(self.facts["data"], data, "data")
        if scenario["max_rounds"] < self.facts["scenario"]["max_rounds"]:
            changes.append(("max_rounds", self.facts["scenario"]["max_rounds"], scenario["max_rounds"]))
        if changes:
            listed = "; ".join(f"{key} was {old!r:.40} and is now {new!r:.40}" for key, old, new in changes[:6])
            raise InputError(f"the run cannot resume, since its scenario or data changed: {listed}")

    def restore(self, name: str, part: Any) -> None:
        own = {key.removeprefix(f"{name}/"): array for key, array in self.arrays.items() if key.startswith(f"{name}/")}
        try:
            restore(part, self.parts[name], own)
        except UnsavableError as error:
            raise InputError(f"the run cannot resume: {error}") from None
