"""Answers the requests of child_process.py about the PDF whose path is the one argument."""

import json
import resource
import sys
from pathlib import Path
from typing import Any

BAD_FILE, LOCKED, NO_LIBRARY = 3, 4, 5  # exit statuses
_MAX_MEMORY = 1536 * 2**20


def main(path: Path) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    import pypdfium2

    from .rendering import Renderer

    try:
        renderer = Renderer(path)
        for line in sys.stdin:
            facts, data = _answer(renderer, path, *json.loads(line))
            print(json.dumps({"facts": facts, "bytes": len(data)}), flush=True)
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except pypdfium2.PdfiumError as error:
        print(error, file=sys.stderr)
        sys.exit(LOCKED if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD else BAD_FILE)


def _answer(renderer: Any, path: Path, command: str, *arguments: Any) -> tuple[Any, Any]:
    if command in ("count_pages", "size", "render", "text_layer"):
        return getattr(renderer, command)(*arguments)  # type: ignore[no-any-return]
    import pikepdf

    from . import searchable

    try:
        return getattr(searchable, command)(path, *arguments), b""
    except pikepdf.PdfError as error:
        print(str(error).replace(str(path), "the file"), file=sys.stderr)
        sys.exit(BAD_FILE)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except ModuleNotFoundError as missing:
        print(missing, file=sys.stderr)
        sys.exit(NO_LIBRARY)
