"""Reads and writes a PDF, through a separate process (pdf_process/)."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from servekit.runtime import memory
from servekit.runtime.errors import CorruptImage
from servekit.runtime.media.child_process import MAX_SECONDS, ChildProcess
from servekit.runtime.media.text_layer import TextLayer
from servekit.runtime.types import Json

_LOCKED = 4  # the process's exit status
RENDERER_BYTES = 64 * memory.MIB  # enough for an ordinary PDF, apart from the page's bitmap


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024]  # readers allow this much before the signature


class Pdf(ChildProcess):
    package, usual_bytes = "pdf_process", RENDERER_BYTES
    too_slow = "A page of the PDF took over {} s to render. Send it as an image."

    def count_pages(self) -> int:
        return int(self._ask("count_pages")[0])

    def size(self, index: int, megapixels: float) -> tuple[int, int]:
        """The width and height that `render` gives."""
        width, height = self._ask("size", index, megapixels * 1e6)[0]
        return width, height

    def is_signed(self) -> bool:
        return bool(self._ask("is_signed")[0])

    def render(self, index: int, megapixels: float, without_text: bool) -> Image.Image:
        """The page's `info["undrawn_text"]` lists the lines that no font could draw."""
        facts, pixels = self._ask("render", index, megapixels * 1e6, without_text)
        page = Image.frombytes("RGB", facts["size"], pixels, "raw", "RGBX")
        page.info["undrawn_text"] = facts["undrawn"]
        return page

    def text_layer(self, index: int, megapixels: float) -> TextLayer:
        return TextLayer(*self._ask("text_layer", index, megapixels * 1e6))

    def with_text(self, pages: Sequence[tuple[int, Json]]) -> bytes:
        """Return the file with an invisible text layer on these pages, each given by its index."""
        with tempfile.TemporaryDirectory(prefix="servekit-") as folder:
            readings, target = Path(folder, "pages.jsonl"), Path(folder, "searchable.pdf")
            with readings.open("w") as file:
                for each in pages:
                    print(json.dumps(each, default=np.ndarray.tolist), file=file)
            self._ask("add_text", str(readings), str(target), seconds=MAX_SECONDS + len(pages))
            return target.read_bytes()

    def _error_for(self, status: int, reason: str) -> Exception:
        if status == _LOCKED:
            return CorruptImage("The PDF is locked with a password. Send a copy without one.")
        return CorruptImage(
            f"The PDF can't be rendered ({reason}). Send the whole file, or save it again."
        )
