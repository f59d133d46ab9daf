"""A program that reads a PDF from its input, for pdf.py. It imports nothing of ours.

Without a page's index it prints the number of pages. With one, it prints the page's width and
height on a line, and then its RGBX pixels. For a bad file it exits with REFUSED and a reason.
"""

import math
import resource
import sys

REFUSED = 3
DPI = 300
# A poster at 300 dpi would be far larger, and its text is large too.
MAX_PIXELS = 25e6
_MAX_MEMORY = 1536 * 2**20


def main(index: int | None = None, max_pixels: float = MAX_PIXELS) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(sys.stdin.buffer.read())
        if index is None:
            print(len(document))
            return
        document.init_forms()  # or what was typed into a form stays invisible
        page = document[index]
        width, height = page.get_size()  # in points
        scale = min(DPI / 72, math.sqrt(min(max_pixels, MAX_PIXELS) / (width * height)))
        # pypdfium2 rounds sizes up, and 792 points would come to 3300.0000000000005 pixels.
        bitmap = page.render(scale * (1 - 1e-9), rev_byteorder=True, prefer_bgrx=True)
    except pypdfium2.PdfiumError as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
    sys.stdout.buffer.write(b"%d %d\n" % (bitmap.width, bitmap.height))
    sys.stdout.buffer.write(bitmap.buffer)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
