"""The handlers of a pipeline's models, each with its own files and the pipeline's networks."""

from collections.abc import Mapping
from pathlib import Path

from servekit.runtime.engines.network import Network
from servekit.runtime.errors import RequestError, attempt
from servekit.runtime.handlers.base import Handler
from servekit.runtime.handlers.image import ImageHandler
from servekit.runtime.handlers.importing import import_handler
from servekit.runtime.handlers.options import BaseOptions, parse_options
from servekit.runtime.record import MEMBERS_DIR, NETWORKS_DIR, Record, member_network
from servekit.runtime.types import Json

_CROPS_A_BATCH = 8
_EVERY = 100_000


def load_members(
    folder: Path, record: Record, networks: Mapping[str, Network]
) -> dict[str, Handler]:
    members = {}
    for model, own in record.members.items():
        has_crops = any(each.crops and each.model == model for each in record.steps.values())
        batch_size = max(own.batch_size, record.batch_size, _CROPS_A_BATCH * has_crops)
        own = own.model_copy(update={"batch_size": batch_size, "limits": record.limits})
        names = {name: member_network(model, name) for name in own.networks}
        place = folder / MEMBERS_DIR / model
        handler = import_handler(place)(place, own, {k: networks[v] for k, v in names.items()})
        handler._network_folders = [folder / NETWORKS_DIR / each for each in names.values()]
        handler.setup()
        members[model] = handler
    return members


def whole_options(member: Handler, given: Json, lowest: float | None) -> BaseOptions | None:
    """The options under which a result has every score that a condition may test, or None if the
    step's own do. `lowest` is the least min_score among the conditions."""
    if not isinstance(member, ImageHandler):
        return None
    known, usual = member.Options.model_fields, parse_options(member.Options, given)
    tries: list[Json]
    if member._record.task == "detector":
        floor = min(getattr(usual, "min_score", 0), 1 if lowest is None else max(0, lowest))
        tries = [{"min_score": floor, "max_detections": _EVERY}]
    else:  # a user's handler may refuse some of these values
        counts = [_EVERY, *label_count(member)]
        tries = [{"top_k": n, "thresholds": {}, "min_score": s} for n in counts for s in (None, 0)]
    for lifted in tries:
        wanted = given | {name: value for name, value in lifted.items() if name in known}
        if not isinstance(options := attempt(parse_options, member.Options, wanted), RequestError):
            return None if options == usual else options
    raise ValueError(f"{member._record.name}'s options can't give every label's score.")


def label_count(member: Handler) -> list[int]:
    files = (folder / "labels.txt" for folder in member._network_folders)
    return [len(each.read_bytes().splitlines()) for each in files if each.exists()]
