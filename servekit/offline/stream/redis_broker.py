"""A Broker on Redis Streams, with a consumer group."""

import math
import re
import secrets
import shlex
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from servekit.common.answering import Answer
from servekit.common.errors import UserError
from servekit.offline.stream.interfaces import Backlog, Message, Streams, Unavailable

_TIMEOUT_SECONDS = 10
_CLAIM_EVERY_SECONDS = 1
_UNSUPPORTED_SERVER_ERRORS = ("unknown command", "DB index")  # Redis gives these no code
# Each version of redis-py has classes for some of these, and then drops the code from the text.
_CLUSTER_ERROR = re.compile(r"(Moved|Ask)Error|CrossSlot|\b(CROSSSLOT|MOVED|ASK)\b")
# A message that is no longer pending is already answered. The acknowledgement comes last, since
# Redis does not undo a script that fails.
_FINISH = """
local group, receipt = ARGV[1], ARGV[2]
if #redis.call('XPENDING', KEYS[1], group, receipt, receipt, 1) == 0 then return 0 end
local last = 3 + ARGV[3]
if #ARGV > last then redis.call('XADD', KEYS[3], '*', unpack(ARGV, last + 1)) end
redis.call('XADD', KEYS[2], '*', unpack(ARGV, 4, last))
return redis.call('XACK', KEYS[1], group, receipt)
"""
# An idle member names the group's model, so that no further key needs a slot or a permission.
_OWNER = "model:"
_FIND_OWNER = f"""
for _, member in ipairs(redis.call('XINFO', 'CONSUMERS', KEYS[1], ARGV[1])) do
  if member[2]:sub(1, {len(_OWNER)}) == '{_OWNER}' then return member[2] end
end
redis.call('XGROUP', 'CREATECONSUMER', KEYS[1], ARGV[1], ARGV[2])
return ARGV[2]
"""


class RedisBroker:
    def __init__(self, url: str, streams: Streams, claim_after: float) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                url if "://" in url else f"redis://{url}",
                protocol=2,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                max_connections=2**16,  # each of the consumer's threads takes one
                retry=Retry(NoBackoff(), 0),  # the consumer backs off
            )
        except ValueError:
            raise UserError(
                "Write --redis as redis://HOST:PORT/DB, or rediss:// for TLS."
            ) from None
        self._streams = streams
        self._group = streams.input, streams.group
        self._name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._claim_after_ms = round(1000 * claim_after)
        self._finish: Any = self._redis.register_script(_FINISH)
        self._has_group, self._claim_from, self._claim_at = False, b"0-0", 0.0

    def take(self, limit: int, seconds: float) -> list[Message]:
        with self._connected():
            entries = self._claim(limit) if time.monotonic() > self._claim_at else []
            if not entries:
                new, block = {self._streams.input: ">"}, max(1, round(1000 * seconds))
                read = self._redis.xreadgroup(self._streams.group, self._name, new, limit, block)
                entries = read[0][1] if read else []
        return [Message(receipt, fields) for receipt, fields in entries if receipt]

    def renew(self, receipts: Collection[bytes]) -> None:
        if receipts:
            with self._connected():
                self._redis.xclaim(*self._group, self._name, 0, list(receipts), justid=True)

    def finish(self, message: Message, answer: Answer, is_dead: bool) -> bool:
        streams, name = self._streams, message.fields.get(b"id", message.receipt)
        letter = message.fields | {b"id": name, b"error": answer.json} if is_dead else {}
        output = ["id", name, "model", streams.model, "version", answer.version]
        output += ["meta", message.fields[b"meta"]] if b"meta" in message.fields else []
        output += [answer.key, answer.json]
        arguments = [streams.group, message.receipt, len(output), *output, *chain(*letter.items())]
        with self._connected():
            return bool(
                self._finish([streams.input, streams.output, streams.dead_letters], arguments)
            )

    def backlog(self) -> Backlog:
        with self._connected():
            groups = self._redis.xinfo_groups(self._streams.input)
        own: Any = next((g for g in groups if g["name"] == self._streams.group.encode()), {})
        # Redis before 7 reports no lag, and none does after a deletion from the stream's middle.
        return Backlog(math.nan if own.get("lag") is None else own["lag"], own.get("pending", 0))

    def leave(self) -> None:
        """Leave the group, unless this consumer holds messages, which Redis would then drop."""
        with self._connected():
            if not self._redis.xpending_range(*self._group, "-", "+", 1, self._name):
                self._redis.xgroup_delconsumer(*self._group, self._name)

    def _claim(self, limit: int) -> list[Any]:
        self._claim_from, entries, *_ = self._redis.xautoclaim(
            *self._group, self._name, self._claim_after_ms, self._claim_from, limit
        )
        if self._claim_from == b"0-0":  # the scan of pending messages is complete
            self._claim_at = time.monotonic() + _CLAIM_EVERY_SECONDS
        return list(entries)

    def _join(self) -> None:
        for name in (self._streams.input, self._streams.output, self._streams.dead_letters):
            if (kind := self._redis.type(name).decode()) not in ("stream", "none"):
                raise UserError(f"The Redis key {name!r} is a {kind}. Name a stream, or a new key.")
        try:
            self._redis.xgroup_create(*self._group, id="0", mkstream=True)
        except redis.ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise
        # Answers no message, and fails now if the three streams can't be used together.
        self._finish(list(self._streams[:3]), [self._streams.group, "0-0"])
        self._check_owner()
        self._has_group = True

    def _check_owner(self) -> None:
        (stream, group), own = self._group, _OWNER + self._streams.model
        if (owner := self._redis.eval(_FIND_OWNER, 1, stream, group, own).decode()) != own:
            command = shlex.join(["XGROUP", "DELCONSUMER", stream, group, owner])
            raise UserError(
                f"The group {group!r} belongs to the model {owner.removeprefix(_OWNER)}, and two "
                "models in one group would each see only some of the messages. Give "
                f"{self._streams.model} its own --group. To replace that model instead, stop its "
                f"consumers and run `redis-cli {command}`."
            )

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Join the group if needed, and turn Redis's errors into UserError or Unavailable."""
        try:
            if not self._has_group:
                self._join()
            yield
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise UserError(f"Redis refuses: {error} Check the user and password.") from None
        except redis.RedisError as error:
            if _CLUSTER_ERROR.search(f"{type(error).__name__} {error}"):
                raise UserError(
                    "This Redis is part of a cluster, and does not hold all three streams. Use one "
                    "Redis server. Or give the streams one hash tag, as in {jobs}:in and "
                    "{jobs}:out, and name the node that holds it."
                ) from None
            if any(sign in str(error) for sign in _UNSUPPORTED_SERVER_ERRORS):
                raise UserError(
                    f"Redis refuses: {str(error)[:80]}. This needs a database of one Redis server, "
                    "6.2 or newer."
                ) from None
            # After a failover, these connections lead to a replica, and a new one to the primary.
            self._redis.connection_pool.disconnect(inuse_connections=False)
            self._has_group = False  # Redis may restart with no data
            raise Unavailable(f"Redis: {error}") from None
