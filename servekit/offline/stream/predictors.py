"""The two ways for a consumer to run the model: this folder's server, or a pool of its own."""

import json
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from servekit.common.answering import Answer, Item, ModelCrashed
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.offline.pool import Pool
from servekit.offline.stream.interfaces import Predictor, Unavailable
from servekit.offline.uploading import body_and_query
from servekit.runtime.errors import RequestError, TooLarge
from servekit.runtime.protocols.plain import check_size
from servekit.runtime.protocols.replies import to_json
from servekit.server.archives.selection import archive_to_run
from servekit.server.client import Refused, Unreachable
from servekit.server.monitoring.readiness import answer_example
from servekit.server.process import Server

_BATCHES_PER_WORKER = 3  # one runs, one waits, and one is on its way to or from the broker
# Errors that an input may cause every time. TorchServe sends the first when a whole batch fails.
_CRASH_TYPES = (
    "InternalServerException",
    "OutOfTime",
    "EngineUnavailable",
    "WorkerCrashed",
    "WorkerTimeout",
    "Quarantined",
)


def model_name(project: Project, model: str) -> str:
    return (
        Archive.read(project.archive_path(model)).name if model.lower().endswith(".mar") else model
    )


@contextmanager
def open_predictor(
    project: Project, model: str, in_process: bool, warn: Callable[[str], None]
) -> Iterator[Predictor]:
    """Start a pool if `in_process`, and otherwise wait for the project's server."""

    def warn_once(state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            warn(f"Waiting for the server. {state.outcome.exception()}")

    if in_process:
        with Pool(archive_to_run(project, model, warn)) as pool:
            yield PoolPredictor(pool)
        return
    retrying = Retrying(
        retry=retry_if_exception_type(Unavailable), wait=wait_fixed(1), before_sleep=warn_once
    )
    yield retrying(ServerPredictor, project, model_name(project, model))


class PoolPredictor:
    def __init__(self, pool: Pool) -> None:
        self._pool, self.version = pool, pool.record.version
        self.max_bytes = int(pool.record.limits.request_mib * 2**20)
        self.calls = _BATCHES_PER_WORKER * pool.size
        self.batch_size = pool.record.batch_size

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        return self._pool.answer(items)

    def check(self) -> None:
        """Nothing to check: the pool uses a worker only after it has answered the example."""


class ServerPredictor:
    batch_size = 1  # the server makes the batches

    def __init__(self, project: Project, model: str) -> None:
        """Raises Unavailable until the server is up."""
        self._project, self._model = project, model
        self._server: Server | None = None
        self._lock = threading.Lock()
        self._find().model(model)
        with self._connected() as server:
            described = server.client.describe(model)
        filling = _BATCHES_PER_WORKER * described["minWorkers"] * described["batchSize"]
        self.version = str(described["modelVersion"])
        self.calls = max(1, min(filling, sum(described["jobQueueStatus"].values())))

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        return [self._answer(item) for item in items]

    def check(self) -> None:
        with self._connected() as server:
            model = server.client.status().defaults.get(self._model)
            if not (model and model.can_answer):
                raise Unavailable(f"{self._model} has no worker that is ready.")
            answer_example(server, self._model)

    def _answer(self, item: Item) -> Answer:
        with self._connected() as server:
            if server.is_stopping():  # more requests would keep it from draining
                raise Unreachable("The server is stopping.")
            try:
                reply, version = self._client.predict_with_version(
                    self._model, *self._body_and_query(item)
                )
            except RequestError as error:
                return Answer.failure(error)
            except Refused as error:
                if error.error_type in _CRASH_TYPES:
                    raise ModelCrashed(f"The model always failed on this input ({error})") from None
                if _is_server_fault(error):
                    raise
                return Answer(_as_error(error), True, error.version)
        self.version = version or self.version
        # Not to_json, which refuses the NaN that a foreign handler may send.
        return Answer(json.dumps(reply, separators=(",", ":")).encode(), version=version)

    def _body_and_query(self, item: Item) -> tuple[bytes, dict[str, str]]:
        if self._record:
            check_size(len(item.data), self._record.limits)
        body, query = body_and_query(item, self._record)
        if len(body) > self._max_request_size:
            raise TooLarge("The image is larger than max_request_size in config.properties.")
        return body, query

    def _find(self) -> Server:
        with self._lock:
            if self._server is None:
                try:
                    server = Server.running(self._project)
                    self._max_request_size = server.settings().max_request_size
                except UserError as error:
                    raise Unavailable(f"{error} Or give --in-process.") from None
                # Giving up sooner would only queue the same work again.
                self._client = server.new_client(batches=_BATCHES_PER_WORKER + 1)
                served = server.state.models.get(self._model)
                self._record, self._server = served.record if served else None, server
                own = self._record.limits.request_mib * 2**20 if self._record else math.inf
                self.max_bytes = int(min(own, self._max_request_size))
            return self._server

    @contextmanager
    def _connected(self) -> Iterator[Server]:
        """Yield the running server, and turn the client's errors into Unavailable."""
        try:
            yield self._find()
        except (Unreachable, Refused) as error:
            if not (isinstance(error, Refused) and error.status == 503):
                self._server = None  # a restarted server may have another port and other tokens
            raise Unavailable(str(error)) from None


def _is_server_fault(error: Refused) -> bool:
    if error.status == 500:
        return error.error_type != "HandlerError"
    return error.status in (404, 503, 507) or error.error_type == "InvalidKeyException"


def _as_error(error: Refused) -> bytes:
    if error.fields is not None:
        with suppress(ValueError):  # a foreign handler's JSON may hold NaN
            return to_json(error.fields)
    return to_json({"code": error.status, "type": "Refused", "message": str(error)})
