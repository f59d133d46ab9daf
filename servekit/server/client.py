"""The client for TorchServe's inference, management and metrics APIs."""

import json
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3
from urllib3.exceptions import HTTPError

from servekit.common.errors import UserError
from servekit.front.reports import ServerStatus
from servekit.runtime.types import Json
from servekit.server.config.tls import client_context

_VERSION = "X-Model-Version"
_IDLE_CONNECTIONS = 1024  # the most that are kept open for the next requests
_AS_PARAMETER = {
    "batchSize": "batch_size",
    "maxBatchDelay": "max_batch_delay",
    "responseTimeout": "response_timeout",
    "startupTimeout": "startup_timeout",
}


class Unreachable(UserError):
    """The server sent no HTTP reply."""


class UntrustedCertificate(Unreachable):
    """The server's TLS certificate failed verification, so a retry can't help."""


class Refused(UserError):
    """The server answered with an error."""

    def __init__(self, message: str, status: int = 0, body: bytes = b"", version: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.body = body
        self.version = version  # of the model that refused, if one did

    @cached_property
    def fields(self) -> Json | None:
        """The body, if it is a JSON object."""
        with suppress(ValueError):
            if isinstance(fields := json.loads(self.body), dict):
                return fields
        return None

    @property
    def error_type(self) -> str:
        """The body's `type`: the name of a RequestError, or of one of TorchServe's exceptions."""
        return str((self.fields or {}).get("type", ""))

    @property
    def is_overload(self) -> bool:
        """Whether the queue or the upload budget is full. A failing handler gives a 503 too."""
        return self.status == 503 and self.error_type == "ServiceUnavailableException"


class Client:
    def __init__(
        self,
        inference_url: str,
        management_url: str,
        token_for: Callable[[str], str | None],
        timeout: float,
        metrics_url: str = "",
        certificate: Path | None = None,
    ) -> None:
        self.timeout = timeout
        self._urls = {
            "inference": inference_url,
            "management": management_url,
            "metrics": metrics_url,
        }
        self._token_for = token_for
        tls: dict[str, Any] = {}
        # Plain HTTP gets no context, since loading the system's certificates is slow.
        if certificate or any(url.lower().startswith("https:") for url in self._urls.values()):
            tls["ssl_context"] = client_context(certificate)
            tls["assert_hostname"] = False if certificate else None
        # A queue's consumer pays for every request, and httpx takes half as much CPU again.
        self._http = urllib3.PoolManager(maxsize=_IDLE_CONNECTIONS, retries=False, **tls)

    def predict(self, model: str, data: bytes, options: Mapping[str, str] | None = None) -> Any:
        """Return the reply's JSON, or else its text. `model` may be NAME/VERSION."""
        return self.predict_with_version(model, data, options)[0]

    def predict_with_version(
        self, model: str, data: bytes, options: Mapping[str, str] | None = None
    ) -> tuple[Any, str]:
        # A plain TorchServe passes the query on only at /invoke, which takes no version.
        path = f"/predictions/{model}" if "/" in model else f"/models/{model}/invoke"
        response = self._send("inference", "POST", path, data, options)
        try:
            return response.json(), response.headers.get(_VERSION, "")
        except ValueError:
            return _text(response), response.headers.get(_VERSION, "")

    def describe(self, model: str, ask_worker: bool = False) -> Json:
        """Describe a model. `ask_worker` adds `customizedMetadata`, and needs a ready worker."""
        query = {"customized": "true"} if ask_worker else None
        response = self._send("management", "GET", f"/models/{model}", params=query, timeout=30)
        return dict(response.json()[0])

    def versions(self, model: str) -> list[Json]:
        """Describe every loaded version of a model."""
        return list(self._send("management", "GET", f"/models/{model}/all", timeout=30).json())

    def register(self, file: str, workers: int, settings: Json) -> None:
        """Returns before the workers load."""
        query = {"url": file, "initial_workers": workers, "synchronous": "false"}
        query |= {name: settings[key] for key, name in _AS_PARAMETER.items() if key in settings}
        self._send("management", "POST", "/models", params=query)

    def load(self, entry: str, workers: int) -> None:
        """Load an archive that the server could not read at its start. Needs no --allow-deploy."""
        self._send("management", "PUT", f"/servekit/load/{entry}/{workers}")

    def set_default(self, model: str, version: str) -> None:
        self._send("management", "PUT", f"/models/{model}/{version}/set-default")

    def unregister(self, model: str, version: str, seconds: float = 0) -> None:
        """Returns once the requests that the version has accepted are answered."""
        path = f"/models/{model}/{version}"
        self._send("management", "DELETE", path, timeout=seconds or self.timeout)

    def list_models(self) -> list[str]:
        names: list[str] = []
        query: Json = {}
        while True:
            timeout = min(self.timeout, 30)
            page = self._send("management", "GET", "/models", params=query, timeout=timeout).json()
            names += [model["modelName"] for model in page["models"]]
            if not page.get("nextPageToken"):
                return names
            query = {"next_page_token": page["nextPageToken"]}

    def status(self) -> ServerStatus:
        response = self._send("management", "GET", "/servekit/state", timeout=30)
        return ServerStatus.model_validate_json(response.data)

    def set_canary(self, model: str, version: str, share: float) -> list[object]:
        """Start or renew a canary, or end it with a share of 0. Returns its latest trials."""
        path = f"/servekit/canary/{model}/{version}/{share:.8f}"
        return list(self._send("management", "PUT", path, timeout=30).json())

    def set_shadow(self, model: str, version: str, share: float) -> Json:
        """Start or renew a shadow, or end it with a share of 0. Returns its latest replies."""
        path = f"/servekit/shadow/{model}/{version}/{share:.8f}"
        return dict(self._send("management", "PUT", path, timeout=30).json())

    def fail_readiness(self) -> None:
        self._send("management", "PUT", "/servekit/stopping", timeout=5)

    def scale(self, model: str, workers: int) -> None:
        query = {"min_worker": workers, "max_worker": workers}
        self._send("management", "PUT", f"/models/{model}", params=query)

    def metrics(self, model: str = "") -> str:
        """The metrics in Prometheus's text format, with all of `model`'s even if it sleeps."""
        return _text(self._send("metrics", "GET", "/metrics", params={"model": model}))

    def _send(
        self,
        api: str,
        method: str,
        path: str,
        body: bytes | None = None,
        params: Mapping[str, object] | None = None,
        timeout: float | None = None,
    ) -> urllib3.BaseHTTPResponse:
        headers = authorization(None if api == "metrics" else self._token_for(api))
        if api == "inference":
            headers["Accept"] = "application/json"  # so that a PDF comes inside its JSON result
        url = self._urls[api] + path + (f"?{urlencode(params)}" if params else "")
        try:
            response = self._http.urlopen(
                method,
                url,
                redirect=False,
                body=body,
                headers=headers,
                timeout=timeout or self.timeout,
            )
        except HTTPError as error:
            cause = _cause_of(error)
            is_untrusted = isinstance(cause, ssl.SSLCertVerificationError)
            message = f"No answer from {self._urls[api]} ({cause}). See `servekit logs`."
            raise (UntrustedCertificate if is_untrusted else Unreachable)(message) from None
        if (status := response.status) >= HTTPStatus.BAD_REQUEST:
            version = response.headers.get(_VERSION, "")
            raise Refused(f"{status}: {_reason(response)}", status, response.data, version)
        return response


def authorization(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


def _cause_of(error: BaseException) -> BaseException:
    """The socket's or TLS's own error, without urllib3's wrappers."""
    while isinstance(error, HTTPError) and error.__context__:
        error = error.__context__
    return error


def _text(response: urllib3.BaseHTTPResponse) -> str:
    return response.data.decode(errors="replace")


def _reason(response: urllib3.BaseHTTPResponse) -> str:
    try:
        return str(response.json()["message"])
    except (ValueError, LookupError, TypeError):
        if response.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:  # from plain TorchServe
            return "The file is larger than max_request_size in config.properties."
        return _text(response) or response.reason or ""
