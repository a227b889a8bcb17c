"""Writing a file so that a kill or a full disk leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

CACHES = ("MPLCONFIGDIR", "CUDA_CACHE_PATH")
"""Unless these name a folder, Matplotlib and CUDA write to the home folder."""


@contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def write(file: Path, content: str | bytes) -> None:
    with replacing(file) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
