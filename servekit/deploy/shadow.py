"""Comparing a loaded version's answers with the live one's, on copies of real requests."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.deploy.agreement import Agreement, Pair
from servekit.runtime.types import Json
from servekit.server.client import Client
from servekit.tasks.registry import ANY_JSON, task_of

_POLL_SECONDS = 0.25
_REPORT_SECONDS = 30
_MOST_PAIRS, _MOST_CHARACTERS = 5000, 50_000_000  # with which a shadow ends early


def run_shadow(
    client: Client,
    live: Archive,
    new: Archive,
    percent: float,
    seconds: float,
    say: Callable[[str], None],
) -> Agreement:
    say(f"Copying {percent:g}% of {new.name}'s requests to {new.version}, for {seconds:g} s")
    replies, dropped, size = list[Json](), 0, 0
    began, reported = time.monotonic(), 0.0
    try:
        while (
            (spent := time.monotonic() - began) < seconds
            and len(replies) < _MOST_PAIRS
            and size < _MOST_CHARACTERS
        ):
            latest = client.set_shadow(new.name, new.version, percent / 100)
            replies += latest["pairs"]
            dropped += latest["dropped"]
            size += sum(len(each["live"]) for each in latest["pairs"])
            if spent > reported + _REPORT_SECONDS:
                reported = spent
                say(f"  {len(replies):,} requests so far")
            time.sleep(_POLL_SECONDS)
    finally:
        with suppress(UserError):  # the front then ends it within seconds
            client.set_shadow(new.name, new.version, 0)
    pairs = [
        pair
        for number, each in enumerate(replies, 1)
        for pair in _as_pairs(f"request {number}", each)
    ]
    task = task_of(live.record, pairs[0].live if pairs else None).compared_with(new.record)
    # A request may ask for another shape, as over Triton's protocol. Its numbers can't be judged.
    if usual := [each for each in pairs if task.is_valid(each.live)]:
        if len(usual) < len(pairs):
            say(f"  left out    {len(pairs) - len(usual):,} whose replies have another shape")
    else:
        task, usual = ANY_JSON, pairs
    say(f"  compared    {len(usual):,}, and {dropped:,} were dropped to spare the live version")
    return Agreement(task, usual)


def _as_pairs(name: str, replies: Json) -> list[Pair]:
    live, new = _parsed(replies["live"]), _parsed(replies["candidate"])
    if replies["status"] != 200:
        return [
            Pair(name, e, None, f"{replies['status']}: {replies['candidate']}")
            for e in _results(live) or [live]
        ]
    if (several := _results(live)) and len(several) == len(theirs := _results(new)):
        return [
            Pair(f"{name}, file {n}", a, b)
            for n, (a, b) in enumerate(zip(several, theirs, strict=True), 1)
        ]
    return [Pair(name, live, new)]


def _results(reply: Any) -> list[Any]:
    """Those of a request with several files."""
    is_several = isinstance(reply, dict) and list(reply) == ["results"]
    return reply["results"] if is_several and isinstance(reply["results"], list) else []


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
