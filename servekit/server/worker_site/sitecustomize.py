"""Python runs this first in each worker, whoever built its archive. It mends one fault.

With uploads in the heap (see launch.py), a form whose last read happens to be the one on which
Netty joins its buffers, once in 1,024 reads, arrives with the whole form in place of each file.
"""

import json
import os
import re
import runpy
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any


def mend(request: dict[str, Any]) -> None:
    headers = {bytes(each["name"]).lower(): each["value"] for each in request["headers"]}
    if not headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
        return
    length = int(headers.get(b"content-length", -1))
    # A field with no file name has no type either, and is never affected.
    files = [each for each in request["parameters"] if each["contentType"]]
    for number, file in enumerate(files):
        value = file["value"]
        form = value.encode() if isinstance(value, str) else value
        if isinstance(form, bytes | bytearray) and len(form) == length:  # which no part can be
            file["value"] = _as_decoded(_files_in(form)[number], file["contentType"])


def _files_in(form: bytes | bytearray) -> list[bytes]:
    opening = re.search(rb"^--[^\r\n]+", form, re.M)
    assert opening, "Netty has parsed it"
    parts = re.split(rb"\r?\n" + re.escape(opening[0]), form[opening.end() :])[:-1]
    halves = [re.split(rb"\r?\n\r?\n", part, maxsplit=1) for part in parts]
    return [bytes(body) for head, body in halves if re.search(rb"filename\*?=", head, re.I)]


def _as_decoded(data: bytes, content_type: str) -> Any:
    """As TorchServe would have handed it over."""
    if os.environ.get("TS_DECODE_INPUT_REQUEST", "true").lower() == "true":
        with suppress(ValueError):
            if content_type == "application/json":
                return json.loads(data)
            if content_type.startswith("text"):
                return data.decode()
    return bytearray(data)


def _adapt_worker() -> None:
    from ts.protocol import otf_message_handler

    retrieve = otf_message_handler._retrieve_request

    def retrieve_and_mend(connection: Any) -> Any:
        if request := retrieve(connection):
            mend(request)
        return request

    otf_message_handler._retrieve_request = retrieve_and_mend


def _run_hidden_one() -> None:
    """Python runs only the first module of this name, and the user may have one."""
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.origin:
        runpy.run_path(spec.origin, run_name="sitecustomize")


_run_hidden_one()
if any(each.endswith("model_service_worker.py") for each in sys.orig_argv):
    _adapt_worker()
