"""A folder of images and PDFs, each with its true text in a .txt beside it."""

from pathlib import Path

from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.input_files import DOCUMENT_SUFFIXES, image_files


def has_transcripts(folder: Path) -> bool:
    files = image_files(folder, DOCUMENT_SUFFIXES | {".txt"})
    stems = [str(e.with_suffix("")).lower() for e in files if e.suffix.lower() == ".txt"]
    return any(str(e.with_suffix("")).lower() in stems for e in files if e.suffix.lower() != ".txt")


def read_transcripts(folder: Path) -> tuple[dict[Path, str], list[Path]]:
    """Each file's true text, from the .txt beside it, and then the files that have none."""
    files = image_files(folder, DOCUMENT_SUFFIXES | {".txt"})
    texts = {str(file).lower(): file for file in files if file.suffix.lower() == ".txt"}
    truths, without = {}, []
    for file in files:
        if file.suffix.lower() == ".txt":
            continue
        if text := texts.get(str(file.with_suffix(".txt")).lower()):
            truths[file] = read_text(text)
        else:
            without.append(file)
    if not truths:
        raise UserError(
            f"No image in {folder} has its true text beside it. Save that of scan.png as scan.txt, "
            "or its table as scan.csv."
        )
    return truths, without
