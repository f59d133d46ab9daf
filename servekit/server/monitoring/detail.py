"""One served model in detail: its settings, engines and activity."""

from contextlib import suppress
from dataclasses import dataclass, field

from servekit.common.errors import UserError
from servekit.front.reports import ModelStatus, ServerStatus
from servekit.runtime.messages import suggest
from servekit.runtime.record import Signature
from servekit.runtime.types import Json
from servekit.server.monitoring.activity import Activity, read_activity
from servekit.server.process import Server
from servekit.supervisor.checks import read_check


@dataclass
class ModelDetail:
    status: ModelStatus
    threads: int | None = None
    networks: dict[str, str] = field(default_factory=dict)
    signature: Signature | None = None
    warnings: list[str] = field(default_factory=list)


def model_detail(server: Server, name: str, status: ServerStatus | None = None) -> ModelDetail:
    """Read a model's settings back from the server, which silently ignores some that it gets."""
    models = (status or server.client.status()).defaults
    if name not in models:
        raise UserError(f"The server has no model {name!r}. {suggest(name, models)}")
    detail, served = ModelDetail(models[name]), server.state.models.get(name)
    if not (served and served.record and served.version == detail.status.version):
        return detail
    detail.warnings = served.record.warnings
    detail.networks = {key: each.weights for key, each in served.record.networks.items()}
    if description := _description(server, detail.status):
        detail.threads = description["threads"]
        if "inputs" in description:  # an archive from before the v2 protocol has none
            detail.signature = Signature.model_validate(description)
        for network, engine in description["running"].items():
            detail.networks[network] += f", {engine}"
    return detail


def model_activity(server: Server, model: ModelStatus) -> Activity | None:
    with suppress(UserError):  # config.properties may switch the metrics API off
        return read_activity(server.client.metrics(model.name), model.name, model.version)
    return None


def _description(server: Server, model: ModelStatus) -> Json | None:
    """What only a worker knows. Asking one would wait in the queue, or wake the model."""
    if check := read_check(model.folder):
        return check.description
    if model.ready_workers and not model.is_overloaded:
        return dict(server.client.describe(model.name, ask_worker=True)["customizedMetadata"])
    return None
