"""The errors that fail one request, each with its HTTP status."""

import logging
import traceback
from collections.abc import Callable
from typing import TypeVar

from servekit.runtime.types import Json

T = TypeVar("T")
ItemT = TypeVar("ItemT")
log = logging.getLogger(__name__)


class RequestError(Exception):
    """Fails one request, and no other in its batch. The client reads the message."""

    status = 400

    def as_json(self) -> Json:
        return {"code": self.status, "type": type(self).__name__, "message": str(self)}


class BadRequest(RequestError):
    """The body or an option is malformed."""


class CorruptImage(RequestError):
    """The format is known, but the file is cut short or damaged."""


class TooLarge(RequestError):
    """The request exceeds one of the model's limits."""

    status = 413


class UnsupportedImage(RequestError):
    """The bytes are not an image in a supported format."""

    status = 415


class OutOfTime(RequestError):
    """The work was stopped before TorchServe's response timeout could kill the worker."""

    status = 503


class EngineUnavailable(RequestError):
    """The shared engine has died, and has not restarted yet."""

    status = 503


class HandlerError(RequestError):
    """The handler's own code failed."""

    status = 500


def quoted_lines(text: str) -> str:
    """Prefix each line for the log: plain TorchServe obeys output that starts as "[PID]1" does."""
    return "".join(f"\n| {line}" for line in text.splitlines())


def attempt(work: Callable[..., T], *arguments: object) -> T | RequestError:
    """Return the result of `work(*arguments)`, or the error that its request should get."""
    try:
        return work(*arguments)
    except RequestError as error:
        # A traceback's frames hold the request's body, in a cycle that Python collects late.
        error.__traceback__ = error.__context__ = None
        return error
    except (Exception, SystemExit) as error:
        log.error("The handler failed:%s", quoted_lines(traceback.format_exc()))
        # The exception's text may hold paths or secrets, so it stays in the log.
        failure = HandlerError(
            f"The handler raised {type(error).__name__}. The server's log has the traceback."
        )
        failure.__cause__ = error
        return failure


def attempt_batch(
    work: Callable[[list[ItemT]], list[T]], items: list[ItemT]
) -> list[T | RequestError]:
    """Run a batch. If it fails, run its items one by one, so that only the bad item fails."""
    outcomes = attempt(work, items)
    if not isinstance(outcomes, RequestError):
        return [*outcomes]
    if len(items) == 1 or isinstance(outcomes, EngineUnavailable):
        return [outcomes] * len(items)
    return [attempt_batch(work, [item])[0] for item in items]
