"""Finding the images and documents in a folder, the same way for every command."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from servekit.common.errors import UserError

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "apng avif avifs bmp gif heic heif jfif jpeg jpg mpo png tif tiff webp".split()  # noqa: SIM905
)
HIDDEN_PREFIXES = (".", "__MACOSX")
VIDEO_SUFFIXES = frozenset({".heics", ".m4v", ".mkv", ".mov", ".mp4", ".webm"})
VISUAL_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
DOCUMENT_SUFFIXES = VISUAL_SUFFIXES | {".pdf"}


def has_file_suffix(name: str) -> bool:
    return name.lower().endswith(tuple(DOCUMENT_SUFFIXES))


def spellings(name: str) -> list[str]:
    """A file name in each Unicode form: macOS stores an accent apart from its letter."""
    forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    return list(dict.fromkeys(forms))


def files_under(folder: Path) -> Iterator[Path]:
    """Every file below a folder, in a stable order. Follows links and skips hidden files."""

    def refuse(error: OSError) -> None:
        raise UserError(
            f"Can't read {error.filename}: {error.strerror}. Make it readable, or move it away."
        )

    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        here = Path(parent)
        above = here.parents[: len(here.parts) - len(folder.parts)]
        if any(map(here.samefile, above)):  # a link to an ancestor
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(HIDDEN_PREFIXES))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def image_files(folder: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    images = sorted(file for file in files_under(folder) if file.suffix.lower() in suffixes)
    if not images:
        raise UserError(f"There are no images in {folder}.")
    return images
