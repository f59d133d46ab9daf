"""The stream command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.terminal import say, warn

if TYPE_CHECKING:
    from servekit.offline.stream.interfaces import Broker, Streams


def stream(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    source: Annotated[
        str, typer.Option("--input", metavar="NAME", help="The stream or topic of uploads.")
    ],
    output: Annotated[str, typer.Option(metavar="NAME", help="The stream or topic of answers.")],
    redis: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="SERVEKIT_REDIS", help="Such as redis://localhost."),
    ] = None,
    kafka: Annotated[
        str | None, typer.Option(metavar="HOST:PORT[,...]", help="Kafka's brokers.")
    ] = None,
    kafka_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="librdkafka's properties, for SASL and TLS.")
    ] = None,
    sources: Annotated[
        list[str] | None,
        typer.Option(metavar="STORE", help="A store whose files messages may name."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The consumer group, on Kafka OUTPUT.MODEL.  [default: OUTPUT]"
        ),
    ] = None,
    dead_letters: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For messages that crash the model, on Kafka INPUT.dead.  [default: INPUT:dead]",
        ),
    ] = None,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Run the model here, with no server.")
    ] = False,
    claim_after: Annotated[
        float, typer.Option(min=2, metavar="S", help="Seconds until a silent consumer is dead.")
    ] = 15,
    grace: Annotated[
        float, typer.Option(min=0, metavar="S", help="Seconds that a stop waits for messages.")
    ] = 30,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="Serve Prometheus metrics.")
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(metavar="H", help="The metrics address.")
    ] = "127.0.0.1",
) -> None:
    """Answer each message of a Kafka topic or a Redis stream, sharing the work with others."""
    from servekit.offline.stream.consumer import Consumer
    from servekit.offline.stream.interfaces import Streams
    from servekit.offline.stream.metrics import Metrics, Outcome
    from servekit.offline.stream.predictors import model_name, open_predictor
    from servekit.offline.stream.redis_broker import RedisBroker
    from servekit.offline.stream.sources import Sources

    if not (kafka or redis) or (kafka and redis and redis != os.environ.get("SERVEKIT_REDIS")):
        raise typer.BadParameter("give either --kafka or --redis")
    if kafka_config and not kafka:
        raise typer.BadParameter("also give --kafka", param_hint="--kafka-config")
    project = Project()
    name = model_name(project, model)
    dead_letters = dead_letters or (f"{source}.dead" if kafka else f"{source}:dead")
    streams = Streams(
        source, output, dead_letters, group or (f"{output}.{name}" if kafka else output), name
    )
    if len(set(streams[:3])) < 3:
        raise typer.BadParameter("--input, --output and --dead-letters must be three streams")
    stores, metrics = Sources(project, sources or []), Metrics(streams)
    if kafka:
        broker = _kafka_broker(kafka, kafka_config, streams, claim_after, grace)
    else:
        broker = RedisBroker(str(redis), streams, claim_after)
    if metrics_port:
        metrics.serve(metrics_host, metrics_port)
    with open_predictor(project, model, in_process, warn) as predictor:
        consumer = Consumer(broker, predictor, stores, metrics, warn)
        consumer.stop_on_signals()
        at_once = f"up to {consumer.capacity} messages at once"
        say(f"Reading {source} as a member of group {streams.group}, {at_once}")
        left = consumer.run(grace)
    results, errors, dead = map(metrics.total, (Outcome.RESULT, Outcome.ERROR, Outcome.DEAD))
    say(f"Stopped after {results:,} results, {errors:,} errors, {dead:,} dead letters.")
    if left:
        warn(f"{left} unfinished messages are left for another consumer to claim.")


def _kafka_broker(
    servers: str, config: Path | None, streams: "Streams", claim_after: float, grace: float
) -> "Broker":
    try:
        from servekit.offline.stream.kafka.broker import KafkaBroker
    except ModuleNotFoundError:
        raise UserError('--kafka needs one more package: pip install ".[kafka]"') from None
    from servekit.offline.stream.kafka.settings import Settings

    return KafkaBroker(Settings(servers, config, claim_after), streams, grace)
