"""Finds the document that a request asks for."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import unquote

from servekit.api import metadata
from servekit.api.documents import Document, error_document, json_document
from servekit.api.openapi import openapi
from servekit.api.served import ServedModel
from servekit.api.ui import ui_page
from servekit.front.reports import Availability

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(config|stats))?")
_SERVER_ROUTES: dict[str, tuple[str, Callable[[Sequence[ServedModel]], Document]]] = {
    "/openapi.json": ("GET", lambda served: json_document(openapi(served))),
    "/ui": ("GET", lambda _: ui_page()),
    "/v1/models": ("GET", lambda served: json_document({"models": _defaults(served)})),
    "/v2": ("GET", lambda _: json_document(metadata.server_metadata())),
    "/v2/": ("GET", lambda _: json_document(metadata.server_metadata())),
    "/v2/repository/index": (
        "POST",
        lambda served: json_document(metadata.repository_index(served)),
    ),
}


def answer(method: str, path: str, models: Sequence[ServedModel]) -> Document:
    """`path` is percent-encoded, and has no query. `models` has every served version."""
    if path in _SERVER_ROUTES:
        allowed, route = _SERVER_ROUTES[path]
    elif match := _MODEL_PATH.fullmatch(path):
        name, version, part = map(unquote, match.groups(""))
        allowed, route = "GET", partial(_model_document, name, version, part)
    elif path.startswith("/v1/models/"):
        allowed, route = "GET", partial(_v1_readiness, unquote(path.removeprefix("/v1/models/")))
    else:
        message = f"There is no route {path}. /openapi.json lists the routes."
        return error_document(404, "ResourceNotFoundException", message)
    if method != allowed:
        message = f"{path} takes {allowed}, not {method}."
        return error_document(405, "MethodNotAllowedException", message, Allow=allowed)
    return route(models)


def _defaults(models: Sequence[ServedModel]) -> list[str]:
    return [each.name for each in models if each.is_default]


def _v1_readiness(name: str, models: Sequence[ServedModel]) -> Document:
    if not (
        model := next((each for each in models if each.name == name and each.is_default), None)
    ):
        message = f"Model not found: {name}. GET /v1/models lists the served models."
        return error_document(404, "ModelNotFoundException", message)
    is_ready = model.state in (Availability.READY, Availability.ASLEEP)
    return json_document({"name": name, "ready": is_ready}, 200 if is_ready else 503)


def _model_document(name: str, version: str, part: str, models: Sequence[ServedModel]) -> Document:
    named = [each for each in models if each.name == name]
    if part == "stats" or (name == "stats" and not (named or version or part)):
        message = "Triton's statistics are not served. Read /metrics on the metrics port instead."
        return error_document(404, "ResourceNotFoundException", message)
    if not named:
        message = f"Model not found: {name}. POST /v2/repository/index lists the served models."
        return error_document(404, "ModelNotFoundException", message)
    versions = [each.version for each in named]
    chosen = [each for each in named if (each.version == version if version else each.is_default)]
    if not chosen:
        wanted = f"version {version}" if version else "default version"
        message = f"Model {name} has no {wanted}. Ask for one of: {', '.join(versions)}."
        return error_document(404, "ModelVersionNotFoundException", message)
    if part == "config":
        return json_document(metadata.model_config(chosen[0]))
    return json_document(metadata.model_metadata(chosen[0], versions))
