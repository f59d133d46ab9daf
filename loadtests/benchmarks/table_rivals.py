"""Prints, as JSON, the tables that Camelot or pdfplumber finds on each page of some PDFs.

It runs in an environment of its own: see real_tables.py.
"""

import json
import sys
from typing import Any


def tables_of(way: str, path: str) -> dict[int, list[Any]]:
    import camelot
    import pdfplumber

    library, _, flavour = way.partition(" ")
    with pdfplumber.open(path) as pdf:
        if library == "pdfplumber":
            settings = {"vertical_strategy": flavour, "horizontal_strategy": flavour}
            return {page.page_number: page.extract_tables(settings) for page in pdf.pages}
        found: dict[int, list[Any]] = {page.page_number: [] for page in pdf.pages}
    for page, tables in found.items():
        try:
            tables += [each.data for each in camelot.read_pdf(path, str(page), flavor=flavour)]
        except Exception as error:  # its page then counts as having no table
            print(f"{way} failed on page {page} of {path}: {error!r}", file=sys.stderr)
    return found


if __name__ == "__main__":
    print(json.dumps([tables_of(sys.argv[1], path) for path in sys.argv[2:]]))
