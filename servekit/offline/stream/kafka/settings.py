"""The properties of librdkafka's consumer and producer: ours, and those of --kafka-config."""

import re
from pathlib import Path
from typing import Any

from servekit.common.errors import UserError
from servekit.common.files import read_text

Properties = dict[str, Any]

_LINE = re.compile(r"([a-z][a-z0-9._]*)\s*=\s*(.*)", re.IGNORECASE)
_SECRET = re.compile(r"password|secret|jaas|\.pem|passphrase|oauthbearer\.config")
# Without these, a message could be lost.
_FIXED_CONSUMER = {"enable.auto.commit": "true", "enable.auto.offset.store": "false"}
_FIXED_PRODUCER = {"enable.idempotence": "true"}
_REFUSED = {
    "group.id": "Give --group instead.",
    "transactional.id": "servekit uses no transactions.",
    "delivery.report.only.error": "servekit waits for each result's acknowledgement.",
    "sasl.jaas.config": "It is Java's. Set sasl.username and sasl.password.",
}
_DEFAULT_MAX_BYTES = 1_000_000  # librdkafka's


class Settings:
    def __init__(self, servers: str, file: Path | None, claim_after: float) -> None:
        self._own = _read(file) if file else {}
        self._session_ms = round(1000 * claim_after)
        # librdkafka's errors reach us through a callback, so its log would only repeat them.
        self._base: Properties = {
            "client.id": "servekit",
            "log_level": 7 if "debug" in self._own else 2,
        }
        self._servers = {"bootstrap.servers": servers}
        if "@" in servers:
            raise UserError("Write --kafka as HOST:PORT, and put any password in --kafka-config.")

    @property
    def poll_seconds(self) -> float:
        """How long the group waits for a consumer that does not poll."""
        return float(self._own.get("max.poll.interval.ms", 300_000)) / 1000

    def client(self, defaults: Properties | None = None) -> Properties:
        return self._base | (defaults or {}) | self._own | self._servers

    def consumer(self, group: str) -> Properties:
        defaults: Properties = {
            "auto.offset.reset": "earliest",
            "auto.commit.interval.ms": 1000,
            "queued.max.messages.kbytes": 16 * 1024,
            "fetch.queue.backoff.ms": 50,
        }
        if self._own.get("group.protocol") != "consumer":  # with which the broker sets these
            session = int(
                self._own.get("session.timeout.ms", min(self._session_ms, 1000 * self.poll_seconds))
            )
            defaults |= {
                "group.protocol": "classic",
                "partition.assignment.strategy": "cooperative-sticky",
                "session.timeout.ms": session,
                "heartbeat.interval.ms": min(3000, session // 4),
            }
        return self.client(defaults) | _FIXED_CONSUMER | {"group.id": group}

    def producer(self, topic_max_bytes: int | None) -> Properties:
        defaults = {
            "message.max.bytes": topic_max_bytes or _DEFAULT_MAX_BYTES,
            # A broker refuses a whole batch for its size, so a large result must travel alone.
            "batch.size": 16 * 1024,
            "linger.ms": 2,
            "message.timeout.ms": 30_000,
            "partitioner": "murmur2_random",  # as Java's clients place a key
        }
        return self.client(defaults) | _FIXED_PRODUCER

    def without_secrets(self, text: str) -> str:
        for name, value in self._own.items():
            text = text.replace(value, "***") if value and _SECRET.search(name) else text
        return text


def _read(file: Path) -> dict[str, str]:
    """Errors never quote the file, since it may hold a secret."""
    properties: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
        if not line or line.startswith(("#", "!")):
            continue
        if not (found := _LINE.fullmatch(line)):
            raise UserError(f"{file}, line {number}: write each property as name=value.")
        name, value = found[1], found[2]
        fixed = (_FIXED_CONSUMER | _FIXED_PRODUCER).get(name, value.lower())
        advice = _REFUSED.get(name) or (
            fixed != value.lower() and "With that value, a message could be lost or repeated."
        )
        if advice or properties.setdefault(name, value) != value:
            raise UserError(f"{file}, line {number}: remove {name}. {advice or 'It is set twice.'}")
        if name in ("max.poll.interval.ms", "session.timeout.ms") and not value.isdecimal():
            raise UserError(f"{file}, line {number}: {name} must be a whole number.")
    return properties
