"""The client for TorchServe's inference, management and metrics APIs."""

import json
import ssl
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import httpx

from servekit.common.errors import UserError
from servekit.runtime.types import Json
from servekit.server.config.tls import client_context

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

    def __init__(self, message: str, status: int = 0, body: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.body = body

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
        # Loading the system's certificates is slow, so plain HTTP gets a context that has none.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if certificate or any(url.lower().startswith("https:") for url in self._urls.values()):
            self._tls = client_context(certificate)
        self._per_thread = threading.local()

    @property
    def _http(self) -> httpx.Client:
        """This thread's own client. A shared pool polls all its connections at every request."""
        if not hasattr(self._per_thread, "http"):
            timeout = httpx.Timeout(self.timeout, connect=5)
            # trust_env would send loopback traffic to the user's HTTP proxy.
            self._per_thread.http = httpx.Client(trust_env=False, timeout=timeout, verify=self._tls)
        return cast(httpx.Client, self._per_thread.http)

    def predict(self, model: str, data: bytes, options: Mapping[str, str] | None = None) -> Any:
        """Return the reply's JSON, or else its text. A NAME/VERSION `model` takes no options."""
        # Only the /invoke route refuses an unknown option.
        path = f"/predictions/{model}" if "/" in model else f"/models/{model}/invoke"
        response = self._send("inference", "POST", path, content=data, params=options)
        try:
            return response.json()
        except ValueError:
            return response.text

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

    def front_state(self) -> bytes:
        """Fetch the JSON that monitoring/state.py reads. Plain TorchServe answers 404."""
        return self._send("management", "GET", "/servekit/state", timeout=30).content

    def set_canary(self, model: str, version: str, share: float) -> list[object]:
        """Start or renew a canary, or end it with a share of 0. Returns its latest trials."""
        path = f"/servekit/canary/{model}/{version}/{share:.8f}"
        return list(self._send("management", "PUT", path, timeout=30).json())

    def fail_readiness(self) -> None:
        self._send("management", "PUT", "/servekit/stopping", timeout=5)

    def scale(self, model: str, workers: int) -> None:
        query = {"min_worker": workers, "max_worker": workers}
        self._send("management", "PUT", f"/models/{model}", params=query)

    def metrics(self) -> str:
        """Fetch the metrics, in Prometheus's text format."""
        return self._send("metrics", "GET", "/metrics").text

    def _send(self, api: str, method: str, path: str, **arguments: Any) -> httpx.Response:
        headers = authorization(None if api == "metrics" else self._token_for(api))
        if api == "inference":
            headers["Accept"] = "application/json"  # so that a PDF comes inside its JSON result
        try:
            response = self._http.request(
                method, self._urls[api] + path, headers=headers, **arguments
            )
        except httpx.TransportError as error:
            kind = UntrustedCertificate if _is_certificate_error(error) else Unreachable
            message = f"No answer from {self._urls[api]} ({error}). See `servekit logs`."
            raise kind(message) from None
        if response.is_error:
            status = response.status_code
            raise Refused(f"{status}: {_reason(response)}", status, response.content)
        return response


def authorization(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


def _is_certificate_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _reason(response: httpx.Response) -> str:
    try:
        return str(response.json()["message"])
    except (ValueError, LookupError, TypeError):
        if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:  # from plain TorchServe
            return "The file is larger than max_request_size in config.properties."
        return response.text or response.reason_phrase
