"""Sorts librdkafka's errors into those that will pass, and those that the user must fix."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import KafkaError, KafkaException

from servekit.common.errors import UserError
from servekit.offline.stream.interfaces import Unavailable
from servekit.offline.stream.kafka.settings import Settings

_ADVICE = {
    code: advice
    for advice, codes in {
        "Check security.protocol and the sasl properties in --kafka-config.": (
            KafkaError._AUTHENTICATION,
            KafkaError.SASL_AUTHENTICATION_FAILED,
            KafkaError.UNSUPPORTED_SASL_MECHANISM,
        ),
        "Check security.protocol and the ssl properties in --kafka-config.": (KafkaError._SSL,),
        "Allow this user to read the input, write the other topics and join the group.": (
            KafkaError.TOPIC_AUTHORIZATION_FAILED,
            KafkaError.GROUP_AUTHORIZATION_FAILED,
            KafkaError.CLUSTER_AUTHORIZATION_FAILED,
        ),
        "Create the topic, or correct its name.": (
            KafkaError.UNKNOWN_TOPIC_OR_PART,
            KafkaError._UNKNOWN_TOPIC,
            KafkaError.TOPIC_EXCEPTION,
        ),
        "Give a --claim-after that the broker allows, as a rule 6 or more.": (
            KafkaError.INVALID_SESSION_TIMEOUT,
        ),
        "Give a --group that only servekit uses.": (KafkaError.INCONSISTENT_GROUP_PROTOCOL,),
        "A compacted topic needs a key in each input.": (KafkaError.INVALID_RECORD,),
        "Correct --kafka-config.": (KafkaError._INVALID_ARG,),
    }.items()
    for code in codes
}


class Errors:
    """Collects what the clients report from their own threads."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lasting: UserError | None = None
        self._cause, self._is_down = "", False

    def note(self, error: KafkaError) -> None:
        if isinstance(raised := self.as_exception(error), UserError):
            self._lasting = raised
        elif error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._is_down = True
        else:
            self._cause = str(raised)

    def check(self) -> None:
        if self._lasting:
            raise self._lasting
        if self._is_down:
            self._is_down = False
            raise Unavailable(self._cause or "Kafka: no broker answers.")

    def as_exception(self, error: KafkaError, topic: str = "") -> UserError | Unavailable:
        where = f"Kafka's topic {topic!r}" if topic else "Kafka"
        text = f"{where}: {self._settings.without_secrets(error.str()).rstrip('.')}."
        if (advice := _ADVICE.get(error.code())) or error.fatal():
            return UserError(f"{text} {advice or 'Start the consumer again.'}")
        return Unavailable(text)

    @contextmanager
    def translated(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise self.as_exception(error.args[0]) from None
