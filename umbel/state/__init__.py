"""An object's ordinary state as JSON and arrays. Nothing is pickled, and restoring imports and calls no stored name.

Whatever cannot come back exactly raises `UnsavableError`, which names the attribute.
"""

from typing import Any

from umbel.arrays import Array
from umbel.state.objects import UnsavableError, attributes
from umbel.state.reader import Reader
from umbel.state.writer import Writer, note_built

__all__ = ["UnsavableError", "freeze", "note_built", "restore"]


def freeze(owner: Any) -> tuple[Any, dict[str, Array]]:
    """Return what `owner.get_state()` gives, or else all its attributes. The arrays are not copied."""
    writer = Writer(owner, saving=True)
    try:
        if hasattr(owner, "get_state") or hasattr(owner, "set_state"):
            state = owner.get_state() if hasattr(owner, "get_state") else attributes(owner)
            tree = writer.write(state, type(owner).__name__)
        else:
            tree = writer.whole()
    except RecursionError:
        raise UnsavableError(f"{writer.path:.60}… is nested too deeply to be saved") from None
    return tree, writer.arrays()


def restore(owner: Any, tree: Any, arrays: dict[str, Array]) -> None:
    """Put saved state into a newly built `owner`."""
    reader, name = Reader(owner, arrays), type(owner).__name__
    if hasattr(owner, "set_state"):
        owner.set_state(reader.read(tree, name))
    elif "whole" in tree:
        reader.whole(tree)
    else:
        vars(owner).update(reader.read(tree, name, vars(owner)))
