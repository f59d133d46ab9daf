"""The served model that `servekit.connect` returns."""

import base64
import json
import logging
import os
import random
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote, urlencode

import httpx

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.offline.predicting import File, Predicting
from servekit.runtime import errors
from servekit.runtime.protocols.base64_files import is_file
from servekit.runtime.protocols.json_bodies import FILE_FIELDS
from servekit.server.client import Unreachable, authorization
from servekit.server.config.tls import client_context
from servekit.server.process import Server

log = logging.getLogger(__name__)

_DEFAULT_URL = "http://127.0.0.1:8080"
_MAX_QUERY = 2000  # the server limits a request line to 4096 bytes
_BY_STATUS = {
    413: errors.TooLarge,
    422: errors.HandlerError,
    500: errors.HandlerError,
    503: errors.OutOfTime,
    504: errors.OutOfTime,
}


class RemoteModel(Predicting):
    """A model on a server. It is thread-safe, and keeps its connections open."""

    def __init__(
        self, model: str, url: str | None, token: str | None, deadline: float, concurrency: int
    ) -> None:
        self._name, _, self._version = model.partition("/")
        self._route, self._deadline, self._concurrency = (
            f"/predictions/{quote(model)}",
            deadline,
            concurrency,
        )
        own = None if url else Server.find(Project())
        if own and own.is_alive():
            url, token = own.state.inference_url, token or own.token("inference")
        self._url = (url or _DEFAULT_URL).rstrip("/")
        self._url = self._url if "://" in self._url else f"http://{self._url}"
        token = token or os.environ.get("SERVEKIT_TOKEN", "").split(",")[0].strip()
        self._http = httpx.Client(
            base_url=self._url,
            headers=authorization(token),
            verify=client_context(own.state.certificate if own else None)
            if self._url.startswith("https")
            else False,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=False,  # which would send loopback traffic to the user's HTTP proxy
        )
        self._pool = ThreadPoolExecutor(concurrency)
        try:
            self._check(self._request("GET", f"/v2/models/{quote(self._name)}/ready", 30))
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> str:
        """The version that answered last, or before that the first one that the server lists."""
        if not self._version:
            self._check(reply := self._request("GET", f"/v2/models/{quote(self._name)}", 30))
            self._version = str(reply.json()["versions"][0])
        return self._version

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._http.close()

    def _outcomes(
        self, files: Iterator[File | Exception], options: Mapping[str, object]
    ) -> Iterator[Any]:
        sent: deque[Future[Any]] = deque()
        try:
            for file in files:
                if self._http.is_closed:
                    raise ValueError(f"{self.name} is closed. Connect again.")
                sent.append(self._pool.submit(self._answer, file, options))
                if len(sent) > self._concurrency:
                    yield sent.popleft().result()
            while sent:
                yield sent.popleft().result()
        finally:
            for each in sent:
                each.cancel()

    def _answer(self, file: File | Exception, options: Mapping[str, object]) -> Any:
        if isinstance(file, Exception):
            return file
        (body, query), ends = _encoded(file.data, options), time.monotonic() + self._deadline
        while True:
            left = max(0.001, ends - time.monotonic())
            try:
                reply = self._request(
                    "POST",
                    self._route,
                    left,
                    content=body,
                    params=query,
                    headers={"X-Deadline-Ms": f"{1000 * left:.0f}"},
                )
            except errors.OutOfTime as late:
                return late
            asked = reply.headers.get("Retry-After", "")
            # A little later than asked, so that clients don't all return at once.
            wait = int(asked) * random.uniform(1, 1.3) if asked.isdecimal() else None
            if (
                reply.status_code not in (429, 503)
                or wait is None
                or time.monotonic() + wait > ends
            ):
                break
            time.sleep(wait)
        self._version = unquote(reply.headers.get("X-Model-Version", "")) or self._version
        self._check(reply)
        return self._result(reply) if reply.is_success else _error_in(reply)

    def _request(self, method: str, path: str, seconds: float, **more: Any) -> httpx.Response:
        try:
            try:
                return self._http.request(method, path, timeout=seconds, **more)
            except (httpx.RemoteProtocolError, httpx.ReadError):  # an idle connection was closed
                return self._http.request(method, path, timeout=seconds, **more)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise errors.OutOfTime(
                f"{self._url} gave no answer in {self._deadline:g} s. Raise `deadline`."
            ) from None
        except httpx.TransportError as error:
            raise Unreachable(
                f"No answer from {self._url} ({error}). Is the server running?"
            ) from None

    def _check(self, reply: httpx.Response) -> None:
        """Raise for what is no fault of one input."""
        fields = _fields(reply) if reply.is_error else {}
        if reply.status_code == 401 or fields.get("type") == "InvalidKeyException":
            raise UserError(
                f"{self._url} refused the token. Give `token`, as `servekit token` prints it."
            )
        if reply.status_code in (403, 404, 502) or reply.is_redirect:
            raise UserError(
                f"{self._url} can't serve {self.name}: {fields.get('message', reply.reason_phrase)}"
            )

    def _result(self, reply: httpx.Response) -> Any:
        if warning := reply.headers.get("X-Warning"):
            log.warning("%s: %s. format=json has the details.", self.name, warning)
        kind = reply.headers.get("Content-Type", "application/json")
        with suppress(ValueError):
            if kind.startswith("application/json"):
                return reply.json()
        return (
            reply.text
            if "charset" in kind or kind.startswith(("text/", "application/json"))
            else reply.content
        )


def _encoded(data: bytes, options: Mapping[str, object]) -> tuple[bytes, dict[str, str]]:
    """A raw body and a query, unless only JSON can carry the options."""
    query = {
        name: each if isinstance(each, str) else json.dumps(each) for name, each in options.items()
    }
    are_plain = all(isinstance(each, str | int | float) for each in options.values())
    if not is_file(data) or (
        are_plain and len(urlencode(query)) < _MAX_QUERY and query.keys().isdisjoint(FILE_FIELDS)
    ):
        return data, query if are_plain else {}
    return json.dumps({**options, "image": base64.b64encode(data).decode()}).encode(), {}


def _fields(reply: httpx.Response) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(fields := reply.json(), dict):
            return fields
    return {}


def _error_in(reply: httpx.Response) -> errors.RequestError:
    fields = _fields(reply)
    kind = getattr(errors, str(fields.get("type")), None)
    if not (isinstance(kind, type) and issubclass(kind, errors.RequestError)):
        kind = _BY_STATUS.get(reply.status_code, errors.RequestError)
    error: errors.RequestError = kind(fields.get("message", reply.reason_phrase))
    error.status = reply.status_code
    return error
