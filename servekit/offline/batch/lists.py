"""Reading a list of inputs: a text or CSV file with a path or URL on each line."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from servekit.common.files import read_text
from servekit.common.input_files import has_file_suffix, spellings
from servekit.common.tables import rows_of


def names_in(listing: Path, warn: Callable[[str], None]) -> Iterator[str]:
    """Yield the listed names. A line that names an existing file is never a comment or unquoted."""

    def on_disk(name: str) -> str | None:
        places = ((each, folder / each) for each in spellings(name) for folder in folders)
        return next((each for each, path in places if os.path.lexists(path)), None)

    folders = Path(), listing.parent
    is_csv = listing.suffix.lower() == ".csv"
    for number, line in enumerate(map(str.strip, read_text(listing).split("\n")), 1):
        name = _unquoted(_file_cell(line) if is_csv else line)
        if not name.strip(",;" if is_csv else ""):
            continue
        if found := on_disk(line) or on_disk(name):
            yield found
        elif not line.startswith("#"):
            yield name
        elif _may_be_a_path(name):
            warn(f"{listing}, line {number} is left out as a comment: no file is named {name!r}.")


def _file_cell(line: str) -> str:
    """The one cell that names a file, or else the whole line. A URL may hold commas of its own."""
    if "://" in line:
        return line
    for separator in ",;":
        cells = [cell for row in rows_of(line, separator) for cell in row.cells]
        files = list(filter(has_file_suffix, cells))
        is_comment = line.startswith("#") and files != cells[:1]
        if len(cells) > 1 and len(files) == 1 and not is_comment:
            return files[0]
    return line


def _unquoted(line: str) -> str:
    """Remove a shell's or a spreadsheet's quotes. A spreadsheet doubles the quotes inside."""
    quoted = re.fullmatch(r"""(["'])(.*)\1""", line)
    return quoted[2].replace('""', '"').strip() if quoted else line


def _may_be_a_path(comment: str) -> bool:
    """Whether a comment deserves a warning. A URL never does, since it may hold a password."""
    is_one_word = bool(re.fullmatch(r"#+[^#\s]+", comment))
    return "://" not in comment and (is_one_word or has_file_suffix(comment))
