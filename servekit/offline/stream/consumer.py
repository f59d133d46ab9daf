"""The consumer: it takes messages from a broker, and finishes each with exactly one answer."""

import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    wait_exponential,
    wait_random_exponential,
)

from servekit.common.answering import Answer, Item, ModelCrashed
from servekit.common.errors import UserError
from servekit.offline.stream.interfaces import Broker, Message, Predictor, Unavailable
from servekit.offline.stream.messages import read_item, source_of, with_advice
from servekit.offline.stream.metrics import Metrics, Outcome, RetryCause
from servekit.offline.stream.sources import Sources
from servekit.runtime.errors import RequestError

T = TypeVar("T")

_TICK_SECONDS = 0.25
# From 0.1 s up to 3 s. Half of it is random, so that consumers don't all retry at once.
_BACKOFF = wait_exponential(0.05, max=1.5) + wait_random_exponential(0.05, max=1.5)
_TRIES_ALONE = 2
_WARN_EVERY_SECONDS = 30


class _Task(NamedTuple):
    message: Message
    item: Item | RequestError


class Consumer:
    def __init__(
        self,
        broker: Broker,
        predictor: Predictor,
        sources: Sources,
        metrics: Metrics,
        warn: Callable[[str], None],
    ) -> None:
        self._broker, self._predictor, self._metrics, self._warn = broker, predictor, metrics, warn
        running, self._sources = predictor.calls * predictor.batch_size, sources
        self._ahead = running if sources.names else 0  # files to fetch while the model works
        self.capacity = running + self._ahead  # the most messages held at once
        # Reading several messages at once costs the broker and us much less than reading each.
        self._min_read = max(predictor.batch_size, running // 3)
        self._held: set[bytes] = set()
        self._to_fetch: SimpleQueue[Message] = SimpleQueue()
        self._waiting: SimpleQueue[_Task] = SimpleQueue()
        self._batch_lock = threading.Lock()
        self._freed = threading.Event()
        self._model_lock = _SharedLock()
        self._fatal: BaseException | None = None
        self._warn_at: dict[RetryCause, float] = {}
        self._renew_at = 0.0
        self._stop_asked: float | None = None

    def stop_on_signals(self) -> None:
        """Make SIGINT and SIGTERM end `run` gracefully."""

        def stop(*_: object) -> None:
            self._stop_asked = self._stop_asked or time.monotonic()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)

    def run(self, grace: float) -> int:
        """Consume until stopped. Returns how many messages were left for other consumers."""
        for step in [self._answer_next] * self._predictor.calls + [self._fetch_next] * self._ahead:
            threading.Thread(target=self._repeat, args=[step], daemon=True).start()
        try:
            while self._with_retries(RetryCause.BROKER, lambda: self._tick(grace)):
                pass
        finally:
            with suppress(Unavailable, UserError):
                self._broker.leave()
        return len(self._held)

    def _tick(self, grace: float) -> bool:
        """Renew the held messages and take more. Returns False once the consumer should exit."""
        now = time.monotonic()
        if self._stop_asked and not (self._held and now < self._stop_asked + grace):
            return False
        if self._fatal:
            raise self._fatal
        if now > self._renew_at:
            self._broker.renew(self._held.copy())
            self._metrics.set_backlog(self._broker.backlog(), len(self._held))
            self._renew_at = time.monotonic() + 2 * _TICK_SECONDS
        self._take()
        return True

    def _take(self) -> None:
        self._freed.clear()
        free = self.capacity - len(self._held)
        if self._stop_asked or free < self._min_read:
            self._freed.wait(_TICK_SECONDS)
            return
        for message in self._broker.take(free, _TICK_SECONDS):
            if message.receipt not in self._held:  # after an outage we may claim our own
                self._held.add(message.receipt)
                if self._ahead and source_of(message):
                    self._to_fetch.put(message)
                else:
                    self._waiting.put(self._as_task(message))

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while True:
                step()
        except BaseException as error:
            self._fatal = error

    def _fetch_next(self) -> None:
        self._waiting.put(self._as_task(self._to_fetch.get()))

    def _as_task(self, message: Message) -> _Task:
        try:
            if not (source := source_of(message)):
                return _Task(message, read_item(message))
            fetch = partial(self._sources.read, source, self._predictor.max_bytes)
            return _Task(message, read_item(message, self._with_retries(RetryCause.STORE, fetch)))
        except RequestError as error:
            return _Task(message, error)

    def _next_batch(self) -> list[_Task]:
        with self._batch_lock, suppress(Empty):
            batch = [self._waiting.get()]
            while len(batch) < self._predictor.batch_size:
                batch.append(self._waiting.get_nowait())
        return batch

    def _answer_next(self) -> None:
        readable: list[tuple[Message, Item]] = []
        for message, item in self._next_batch():
            if isinstance(item, RequestError):
                self._finish(message, Answer.failure(item))
            else:
                readable.append((message, item))
        if not readable:
            return
        try:
            with self._model_lock.shared():
                items = [item for _, item in readable]
                answers = self._with_retries(RetryCause.MODEL, lambda: self._predict(items))
        except ModelCrashed:
            for message, item in readable:
                self._finish(message, *self._answer_alone(item))
            return
        for (message, _), answer in zip(readable, answers, strict=True):
            self._finish(message, answer)

    def _answer_alone(self, item: Item) -> tuple[Answer, bool]:
        """Retry an item of a crashed batch by itself. Returns its answer, and whether it is a
        dead letter: an item that crashes a working model every time."""

        def attempt() -> Answer:
            self._predictor.check()
            # Another consumer may be about to retry the real cause, and must not share our batch.
            time.sleep(random.uniform(0, _TICK_SECONDS))
            return self._predict([item])[0]

        for _ in range(_TRIES_ALONE):
            self._metrics.retries.labels(RetryCause.CRASH).inc()
            try:
                with self._model_lock.exclusive():
                    return self._with_retries(RetryCause.MODEL, attempt), False
            except ModelCrashed as error:
                failure = Answer.failure(error)
        return failure, True

    def _predict(self, items: list[Item]) -> list[Answer]:
        try:
            return self._predictor.answer(items)
        except (ValueError, TypeError, RecursionError) as error:
            # Otherwise this message would end every consumer that claimed it.
            raise ModelCrashed(f"The message can't be sent: {type(error).__name__}.") from None

    def _finish(self, message: Message, answer: Answer, is_dead: bool = False) -> None:
        answer = with_advice(
            answer._replace(version=answer.version or self._predictor.version), message
        )
        finish = partial(self._broker.finish, message, answer, is_dead)
        if self._with_retries(RetryCause.BROKER, finish):
            outcome = Outcome.ERROR if answer.is_error else Outcome.RESULT
            self._metrics.count(Outcome.DEAD if is_dead else outcome)
        self._held.discard(message.receipt)
        if self._stop_asked or self.capacity - len(self._held) >= self._min_read:
            self._freed.set()

    def _with_retries(self, cause: RetryCause, work: Callable[[], T]) -> T:
        """Call `work` until it no longer raises Unavailable."""

        def report(state: RetryCallState) -> None:
            self._metrics.retries.labels(cause).inc()
            if state.outcome and (now := time.monotonic()) >= self._warn_at.get(cause, now):
                self._warn_at[cause] = now + _WARN_EVERY_SECONDS
                self._warn(f"Retrying: {state.outcome.exception()}")

        unavailable = retry_if_exception_type(Unavailable)
        return Retrying(retry=unavailable, wait=_BACKOFF, before_sleep=report)(work)


class _SharedLock:
    """A readers-writer lock. A thread that waits for exclusive use blocks new shared users."""

    def __init__(self) -> None:
        self._entry = threading.Lock()
        self._changed = threading.Condition()
        self._users = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._entry, self._changed:
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._entry:
            with self._changed:
                self._changed.wait_for(lambda: not self._users)
            yield
