"""A folder of images by class: `CLASS/*`, or `train/CLASS/*` and `test/CLASS/*`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from umbel.arrays import Array, stream
from umbel.errors import InputError

TEST_FOLDERS = ("test", "val", "valid", "validation")
LIMIT_BYTES = 32 * 10**9


def read_image_folder(folder: Path, size: int | None) -> dict[str, Array]:
    """Return the images as bytes. Without a test folder, a fixed fifth of each class is held out."""
    inner = {child.name.lower(): child for child in _visible(folder) if child.is_dir()}
    train = _by_class(inner.get("train", folder))
    if "train" in inner and (held_out := next((inner[name] for name in TEST_FOLDERS if name in inner), None)):
        test = _by_class(held_out)
    else:
        mixed = {
            name: [files[i] for i in stream(0, "images", name).permutation(len(files))] for name, files in train.items()
        }
        test = {name: files[: (len(files) + 3) // 5] for name, files in mixed.items()}
        train = {name: files[len(test[name]) :] for name, files in mixed.items()}
    classes = sorted(train)
    if len(classes) < 2:
        raise InputError(f"{folder}: found {len(classes)} folders of images, but each of two or more classes needs one")
    if strangers := sorted(set(test) - set(train)):
        raise InputError(f"{folder}: the class {strangers[0]!r} has test images but no training images")
    listed = [(file, classes.index(name)) for part in (train, test) for name, files in part.items() for file in files]
    first = _read(listed[0][0], size)
    if first.size * len(listed) > LIMIT_BYTES:
        raise InputError(f"{folder}: the images would take over {LIMIT_BYTES // 10**9} GB. Set a smaller image_size.")
    x = np.empty((len(listed), *first.shape), dtype=np.uint8)
    with ThreadPoolExecutor() as pool:
        for row, image in enumerate(pool.map(partial(_read, size=size), (file for file, _ in listed))):
            if image.shape != first.shape:
                raise InputError(f"{listed[row][0]} differs in size from {listed[0][0]}. Set image_size for the job.")
            x[row] = image
    x = x[..., 0] if all((image == image[..., :1]).all() for image in x) else x
    y, cut = np.array([label for _, label in listed]), sum(map(len, train.values()))
    return {"x_train": x[:cut], "y_train": y[:cut], "x_test": x[cut:], "y_test": y[cut:], "classes": np.array(classes)}


def _visible(folder: Path, pattern: str = "*") -> list[Path]:
    found = sorted(folder.glob(pattern))
    return [path for path in found if not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)]


def _by_class(folder: Path) -> dict[str, list[Path]]:
    suffixes = Image.registered_extensions().keys() - {".pdf"}
    found = {
        child.name: [file for file in _visible(child, "**/*") if file.suffix.lower() in suffixes]
        for child in _visible(folder)
        if child.is_dir()
    }
    return {name: files for name, files in found.items() if files}


def _read(file: Path, size: int | None) -> Array:
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # Converting would clip these instead of scaling them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB")
            return np.asarray(ImageOps.fit(image, (size, size)) if size else image)
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image: {error}") from None
