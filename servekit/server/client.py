"""The one client of TorchServe's HTTP APIs."""

from collections.abc import Callable, Mapping
from typing import Any

import httpx

from servekit.errors import UserError
from servekit.runtime.types import Json


class Unreachable(UserError):
    """No HTTP reply came."""


class Refused(UserError):
    """The server answered with an error."""


class Client:
    def __init__(
        self,
        inference_url: str,
        management_url: str,
        token_for: Callable[[str], str | None],
        timeout: float,
        metrics_url: str = "",
    ) -> None:
        self.timeout = timeout
        self._urls = {
            "inference": inference_url,
            "management": management_url,
            "metrics": metrics_url,
        }
        self._token_for = token_for
        # trust_env would send loopback traffic to the user's HTTP proxy.
        self._http = httpx.Client(trust_env=False, timeout=httpx.Timeout(timeout, connect=5))

    def predict(self, model: str, data: bytes, options: Mapping[str, str] | None = None) -> Any:
        """The reply's JSON, or its text where a foreign handler sends something else."""
        # Of the prediction routes, this one passes a query on to the handler.
        path = f"/models/{model}/invoke"
        response = self._send("inference", "POST", path, content=data, params=options)
        try:
            return response.json()
        except ValueError:
            return response.text

    def describe(self, model: str, ask_worker: bool = False) -> Json:
        """With `ask_worker`, a worker adds `customizedMetadata`, so one has to be ready."""
        query = {"customized": "true"} if ask_worker else None
        response = self._send("management", "GET", f"/models/{model}", params=query, timeout=30)
        description: Json = response.json()[0]
        return description

    def list_models(self) -> list[str]:
        models = self._send("management", "GET", "/models").json()["models"]
        return [model["modelName"] for model in models]

    def scale(self, model: str, workers: int) -> None:
        query = {"min_worker": workers, "max_worker": workers}
        self._send("management", "PUT", f"/models/{model}", params=query)

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self._send("metrics", "GET", "/metrics").text

    def _send(self, api: str, method: str, path: str, **arguments: Any) -> httpx.Response:
        headers = authorization(None if api == "metrics" else self._token_for(api))
        try:
            response = self._http.request(
                method, self._urls[api] + path, headers=headers, **arguments
            )
        except httpx.TransportError as error:
            raise Unreachable(
                f"No answer from {self._urls[api]} ({error}). See `servekit logs`."
            ) from None
        if response.is_error:
            raise Refused(f"{response.status_code}: {_reason(response)}")
        return response


def authorization(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


def _reason(response: httpx.Response) -> str:
    try:
        return str(response.json()["message"])
    except (ValueError, LookupError, TypeError):
        if response.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            return "The file is larger than max_request_size in config.properties."
        return response.text or response.reason_phrase
