"""The -o flag, which several commands have."""

from pathlib import Path
from typing import Annotated

import typer

from servekit.common.formats import Format

ModelOptions = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="NAME=VALUE", help="Such as top_k=3; repeatable."),
]


FormatOption = Annotated[
    Format | None, typer.Option("--format", help="The format of OCR's file for each input.")
]


def with_format(
    options: dict[str, str], chosen: Format | None, folder: Path | None, flag: str
) -> dict[str, str]:
    """Add --format to the model's options. `flag` names the folder for the files."""
    options = options | {"format": chosen.value} if chosen else options
    if folder and options.get("format") not in list(Format):
        raise typer.BadParameter(
            "also give --format pdf, hocr, alto, markdown or text", param_hint=flag
        )
    if chosen and not folder:
        raise typer.BadParameter(f"also give {flag} DIR, for the files", param_hint="--format")
    return options


def parse_pairs(written: list[str] | None) -> dict[str, str]:
    if not all("=" in each for each in written or []):
        raise typer.BadParameter("write it as NAME=VALUE, such as top_k=3", param_hint="--option")
    return dict(each.split("=", 1) for each in written or [])
