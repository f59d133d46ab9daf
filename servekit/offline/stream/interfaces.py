"""The two interfaces that a consumer uses: a message broker, and a predictor that runs a model."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from servekit.common.answering import Answer, Item
from servekit.runtime.errors import RequestError


class Unavailable(Exception):
    """The broker, the server or a store is down or full. No message is at fault, so retry."""


class Message(NamedTuple):
    receipt: bytes  # the broker's id for the message
    fields: dict[bytes, bytes]  # `image` or `source`, and any `id`, `meta` and options
    error: RequestError | None = None  # if the broker could not read the fields


class Streams(NamedTuple):
    """Redis's streams or Kafka's topics, and who reads them."""

    input: str
    output: str
    dead_letters: str
    group: str
    model: str


class Backlog(NamedTuple):
    unread: float  # by any consumer of the group
    unfinished: float  # read, and not yet answered


class Broker(Protocol):
    """A message queue. `finish` is called from many threads, and the other methods from one. Any
    method may raise Unavailable, and may then be retried."""

    def take(self, limit: int, seconds: float) -> list[Message]:
        """Take new messages, or those of dead consumers. Waits up to `seconds` for the first."""

    def renew(self, receipts: Collection[bytes]) -> None:
        """Keep other consumers from claiming these messages. Called about twice a second."""

    def finish(self, message: Message, answer: Answer, is_dead: bool) -> bool:
        """Write the answer and any dead letter, and only then acknowledge the message. Returns
        False if the message has passed to another consumer, and nothing was written."""

    def backlog(self) -> Backlog: ...

    def leave(self) -> None: ...


class Predictor(Protocol):
    version: str  # that answered last
    max_bytes: int  # of an input
    calls: int  # the number of concurrent calls that keeps the model busy
    batch_size: int  # the most items for one call

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        """Answer a batch. Raises Unavailable, or ModelCrashed if an item may be the cause."""

    def check(self) -> None:
        """Raise Unavailable unless the model works, so that a crash can be blamed on an input."""
