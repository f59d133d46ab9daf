"""The page for trying the models. It is served as one file, with its style and script inside."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from servekit.api.documents import Document

_SCRIPTS = ("dom.js", "options.js", "objects.js", "pages.js", "results.js", "page.js")


@cache
def ui_page() -> Document:
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    page = _read("page.html").replace("<style></style>", f"<style>{style}</style>")
    page = page.replace(
        '<script type="module"></script>', f'<script type="module">{script}</script>'
    )
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src blob: data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": policy}
    return Document(200, page.encode(), headers)


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
