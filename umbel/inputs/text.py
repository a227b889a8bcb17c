"""Reading a user's text file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from umbel.errors import InputError, suggest


def require_file(file: Path) -> None:
    if not file.is_file():
        raise InputError(f"there is no file {file}. {suggest(file.name, (f.name for f in file.parent.glob('*.*')))}")


@contextmanager
def open_text(file: Path, limit_bytes: int) -> Iterator[TextIO]:
    require_file(file)
    if file.stat().st_size > limit_bytes:
        raise InputError(f"{file}: the file is larger than the limit of {limit_bytes // 10**6} MB")
    try:
        with file.open(encoding="utf-8-sig") as text:
            yield text
    except UnicodeDecodeError:
        raise InputError(f"{file}: the file is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None


def read_text(file: Path, limit_bytes: int) -> str:
    with open_text(file, limit_bytes) as text:
        return text.read()
