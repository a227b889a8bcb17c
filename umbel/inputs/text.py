"""Reading a user's text file."""

from pathlib import Path

from umbel.errors import InputError, suggest


def read_text(file: Path, limit_bytes: int) -> str:
    if not file.is_file():
        raise InputError(f"there is no file {file}. {suggest(file.name, (f.name for f in file.parent.glob('*.*')))}")
    if file.stat().st_size > limit_bytes:
        raise InputError(f"{file}: the file is larger than the limit of {limit_bytes // 10**6} MB")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file}: the file is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
