"""A folder of images, labelled by class subfolders, by labels.tsv or not at all."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.input_files import has_file_suffix, image_files, spellings
from servekit.common.tables import Row, rows_of
from servekit.runtime.messages import suggest

_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image")
_INDEX_COLUMNS = ("class_index", "index")
_NAME_COLUMNS = ("label", "class", "name", "class_name", "wnid", "labels", "tags", "tag")
_FILES_NAMED = 5
_FOR_TAGS = (
    "This model gives an image one class. If it was trained to score each tag separately, add "
    "`activation: sigmoid` to its network and build it again."
)


class Example(NamedTuple):
    path: Path
    classes: frozenset[int]  # empty with no label; several where the model repeats a name


def read_dataset(
    folder: Path,
    labels: Sequence[str] | None,
    warn: Callable[[str], None] = lambda _: None,
    has_tags: bool = False,
) -> list[Example]:
    """Match the folder's images to the model's `labels`, or with None number the folder's own
    classes. `warn` names what is left out. With `has_tags`, an image has any number of classes."""
    files = image_files(folder)
    classes = _OwnClasses() if labels is None else _Classes(labels)
    table = next((path for path in folder.iterdir() if path.name.lower() == "labels.tsv"), None)
    if table:
        examples = _read_table(table, classes, warn, has_tags)
        _name_left_out(files, examples, f"{table.name} gives them no class", warn)
        return examples

    names = {file: file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    found = {name: classes.named(name) for name in sorted(set(names.values()))}
    if not any(found.values()):
        return [Example(file, frozenset()) for file in files]
    for name in found:
        if not found[name]:
            raise UserError(f"{folder / name}: {classes.unknown(name)}")
    examples = [Example(file, found[name]) for file, name in names.items()]
    _name_left_out(files, examples, "they are in no class's subfolder", warn)
    return examples


def _name_left_out(
    files: list[Path], examples: list[Example], reason: str, warn: Callable[[str], None]
) -> None:
    used = {example.path for example in examples}
    if left := [str(file) for file in files if file not in used]:
        more = f" and {len(left) - _FILES_NAMED:,} more" if len(left) > _FILES_NAMED else ""
        warn(f"Images left out, as {reason}: {', '.join(left[:_FILES_NAMED])}{more}")


class _Classes:
    """Finds a model's classes by name, by ImageNet id or by index."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._by_name: defaultdict[str, set[int]] = defaultdict(set)
        for index, label in enumerate(labels):
            for name in (label, label.partition(",")[0]):
                self._by_name[fold(name)].add(index)

    def named(self, name: str, /) -> frozenset[int]:
        if fold(name) in self._by_name:
            return frozenset(self._by_name[fold(name)])
        if re.fullmatch(r"n\d{8}", name.lower()) and len(self._labels) == 1000:
            from timm.data import ImageNetInfo

            ids = ImageNetInfo().label_names()
            return frozenset(index for index, each in enumerate(ids) if each == name.lower())
        return self.numbered(name)

    def numbered(self, text: str, /) -> frozenset[int]:
        number = re.fullmatch(r"(\d+)(\.0+)?", text)  # spreadsheets write 3 as 3.0
        valid = number and int(number[1]) < len(self._labels)
        return frozenset([int(number[1])] if number and valid else [])

    def unknown(self, name: str) -> str:
        return (
            f"the model has no class {name!r}. Use a label, or an index below "
            f"{len(self._labels)}. {suggest(name, self._labels)}"
        )


class _OwnClasses(_Classes):
    """Gives every new name the next number."""

    def __init__(self) -> None:
        super().__init__([])

    def named(self, name: str, /) -> frozenset[int]:
        if not name:
            return frozenset()
        return frozenset(self._by_name.setdefault(fold(name), {len(self._by_name)}))

    def numbered(self, text: str, /) -> frozenset[int]:
        return self.named(text)

    def unknown(self, name: str) -> str:
        return "the file has no class. Add one."


def fold(name: str) -> str:
    return "_".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


class _Columns(NamedTuple):
    header_line: int = 0
    file: int = 0
    label: int = 1
    is_index: bool = False


def _find_columns(rows: list[Row]) -> _Columns:
    """Find the columns by the first header. A commented header counts only if it is alone."""
    for row in sorted(rows, key=lambda row: row.has_comment_mark):
        header = [fold(cell.lstrip("#")) for cell in row.cells]
        file_at = [header.index(name) for name in _FILE_COLUMNS if name in header]
        class_at = [header.index(name) for name in _INDEX_COLUMNS + _NAME_COLUMNS if name in header]
        if file_at and class_at:
            return _Columns(
                row.line, file_at[0], class_at[0], header[class_at[0]] in _INDEX_COLUMNS
            )
    return _Columns()


def _tags(cell: str, find: Callable[[str], frozenset[int]]) -> list[str]:
    """A label may hold a separator itself, so the whole cell is tried first."""
    splits = (
        [name.strip() for name in re.split(each, cell)] for each in ("\n", "[;|\n]", "[,;|\n]")
    )
    names = [[name for name in each if name] for each in splits]
    return next((each for each in [*names, cell.split()] if all(map(find, each))), names[-1])


def _read_table(
    table: Path, classes: _Classes, warn: Callable[[str], None], has_tags: bool
) -> list[Example]:
    rows = list(rows_of(read_text(table), "\t"))
    columns = _find_columns(rows)
    find = classes.numbered if columns.is_index else classes.named
    examples: dict[Path, Example] = {}
    for row in rows:
        where = f"{table}, line {row.line}"
        file, label = row.cell(columns.file), row.cell(columns.label)
        paths = [table.parent / name for name in spellings(file.replace("\\", "/"))]
        path = next(filter(os.path.isfile, paths), None)  # Path's would raise for a long comment
        # A # starts a comment, unless it belongs to the name of the row's file or class.
        is_named_so = path and (columns.file == 0 or (columns.label == 0 and find(label)))
        is_comment = row.has_comment_mark and not is_named_so
        if is_comment or row.line <= columns.header_line:
            if name := next(filter(has_file_suffix, row.cells), file if path else None):
                reason = "as a comment" if is_comment else "as it lies above the header"
                warn(f"{where}, with {name!r}, is left out {reason}.")
            continue
        if len(row.cells) <= max(columns.file, columns.label) and not (has_tags and path):
            raise UserError(f"{where}: expected a file and its class, with a tab between them.")
        if not path:
            raise UserError(
                f"{where}: there is no file {file!r}. If this line is a header, name its columns "
                "`file` and `label`."
            )
        names = _tags(label, find) if has_tags else [label]
        if has_tags and not columns.header_line:  # each further cell may be another tag
            names += [cell for cell in row.cells[2:] if find(cell)]
        for name in (each for each in names if not find(each)):
            if not has_tags and len(tags := _tags(label, find)) > 1 and all(map(find, tags)):
                raise UserError(f"{where}: {path.name} has several tags. {_FOR_TAGS}")
            raise UserError(f"{where}: {classes.unknown(name)}")
        found = frozenset[int]().union(*map(find, names))
        if has_tags:  # a file may also have a row for each tag
            examples[path] = Example(path, found | examples.get(path, Example(path, found)).classes)
            continue
        if path in examples and examples[path].classes != found:
            advice = "Keep one." if isinstance(classes, _OwnClasses) else _FOR_TAGS
            raise UserError(f"{where}: {path.name} has another class further up. {advice}")
        if path in examples:
            warn(f"{where} repeats {file!r}, which counts once.")
        examples[path] = Example(path, found)
    if not examples:
        raise UserError(f"{table} lists no files. Write a file and its class on each line.")
    return list(examples.values())
