"""Sending requests through Locust, keeping every sample, and noticing a server that is gone."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import gevent
from gevent.event import Event
from locust import FastHttpUser

from servekit.bench.payloads import Payload, make_payloads, read_images
from servekit.bench.plan import Target
from servekit.bench.replies import ReplyKind, find_problem
from servekit.bench.runs import Sample
from servekit.bench.targets import authorization

now = time.monotonic

_REFUSED = "connection refused"
_DEAD_AFTER_SECONDS = 1.0
_WATCH_SECONDS = 0.1
# Without it, a closed loop would spin on quick errors and take the server's cores.
PAUSE_AFTER_ERROR = 0.01


class CheckedUser(FastHttpUser):
    abstract = True
    insecure = False
    network_timeout = 24 * 3600.0  # Traffic watches for silence, which a long queue is not

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        # A redirect would send the load, and the token, somewhere else.
        self.client.client.redirect_response_codes = frozenset()


class Traffic:
    """All the requests of one process. Times are this process's monotonic ones."""

    def __init__(self, timeout: float, on_abort: Callable[[str], None] = lambda _: None) -> None:
        self.samples: list[Sample] = []
        self.aborted: str | None = None
        self.stopping = Event()
        self._timeout = timeout
        self._on_abort = on_abort
        self._in_flight: dict[object, tuple[str, Sample]] = {}
        self._last_reply: dict[str, float] = {}
        self._refused_since: dict[str, float] = {}
        self._watcher = gevent.spawn(self._watch)

    def request(
        self,
        user: CheckedUser,
        name: str,
        server: str,
        call: str,
        token: str | None,
        reply: ReplyKind = "json",
        payload: Payload | None = None,
        due: float | None = None,
    ) -> bool:
        """`call` is a method and a path. Returns whether the reply was valid."""
        if self.aborted:
            return False
        method, path = call.split()
        headers = authorization(token) | ({"Content-Type": payload.content_type} if payload else {})
        key, sent = object(), now()
        sample = Sample(name, due or sent, sent, sent, payload.files if payload else 0)
        self._in_flight[key] = server, sample
        with user.client.request(
            method,
            server + path,
            name=name,
            data=payload.body if payload else None,
            headers=headers,
            catch_response=True,
        ) as response:
            end = now()
            error, detail = _judge(response, reply, sample.images or 1)
            if error:
                response.failure(error)
            else:
                response.success()
        if self._in_flight.pop(key, None):  # or it has been written off
            self.samples.append(sample._replace(end=end, error=error, detail=detail))
        if error == _REFUSED:
            self._refused_since.setdefault(server, end)
        elif response.status_code:
            self._refused_since.pop(server, None)
            self._last_reply[server] = end
        return error is None

    def finish(self) -> None:
        """Send no more, and wait for what is in flight: the slowest requests end last."""
        self.stopping.set()
        while self._in_flight:
            gevent.sleep(0.005)
        self._watcher.kill(block=False)
        if self._refused_since and not self.aborted:
            self.abort(_died(next(iter(self._refused_since))))

    def abort(self, reason: str, blame: bool = True) -> None:
        """With `blame`, what is in flight counts as failed; otherwise it is dropped."""
        if self.aborted:
            return
        self.aborted = reason
        self.stopping.set()
        for _, sample in self._in_flight.values() if blame else ():
            self.samples.append(sample._replace(end=now(), error="no reply"))
        self._in_flight.clear()
        self._on_abort(reason)

    def _watch(self) -> None:
        while not self.aborted:
            gevent.sleep(_WATCH_SECONDS)
            # Reversed, so that each server's oldest request is the one that stays.
            oldest = {server: sample.sent for server, sample in reversed(self._in_flight.values())}
            for server, sent in oldest.items():
                if now() - max(sent, self._last_reply.get(server, sent)) > self._timeout:
                    self.abort(
                        f"{server} hangs: it answered nothing for {self._timeout:g} s. See its "
                        "log, or raise --timeout if one request can take that long."
                    )
            for server, since in self._refused_since.items():
                if now() - since > _DEAD_AFTER_SECONDS:
                    self.abort(_died(server))


class Sender:
    """A target's requests: its images in turn, to its URLs in turn."""

    def __init__(self, target: Target, seed: int) -> None:
        self.target = target
        self.images = read_images(target, seed)
        self._payloads = itertools.cycle(make_payloads(self.images, target.files_per_request))
        self._urls = itertools.cycle(target.urls)

    def send(
        self,
        traffic: Traffic,
        user: CheckedUser,
        due: float | None = None,
        payload: Payload | None = None,
    ) -> bool:
        model, token, reply = self.target.model, self.target.token, self.target.reply
        call, payload = f"POST /predictions/{model}", payload or next(self._payloads)
        return traffic.request(user, model, next(self._urls), call, token, reply, payload, due)


def _judge(response: Any, reply: ReplyKind, files: int) -> tuple[str | None, str]:
    """The kind of error, if any, and its details."""
    failure = response.request_meta["exception"]
    if not response.status_code or (failure and 200 <= response.status_code < 300):
        refused = isinstance(failure, ConnectionRefusedError)
        return _REFUSED if refused else "connection failed", repr(failure)[:200]
    try:
        body = bytes(response.content or b"")
    except Exception:  # TorchServe resets the connection after an error, and may cut its body off
        body = b""
    error = find_problem(reply, response.status_code, body, files)
    return error, body[:300].decode(errors="replace") if error else ""


def _died(server: str) -> str:
    return f"{server} has died: it refuses connections. See its log."
