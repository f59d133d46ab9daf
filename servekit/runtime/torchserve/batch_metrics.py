"""The metrics that every model has. docs/metrics.md lists them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from servekit.runtime.protocols.replies import Reply
from servekit.runtime.torchserve.metrics import Counter, Histogram

STAGES = ("decode", "preprocess", "model", "postprocess")

_REQUESTS = Counter("servekit_requests_total")
_IMAGES = Counter("servekit_images_total")
_BATCHES = Counter("servekit_batches_total")
_ERRORS = Counter("servekit_errors_total", ["kind"])
_SECONDS = {stage: Histogram(f"servekit_{stage}_seconds") for stage in STAGES}


def count_batch(
    replies: Sequence[Reply], seconds: Mapping[str, float], networks: Collection[str]
) -> None:
    _BATCHES.add()
    _REQUESTS.add(len(replies))
    if not replies:  # at a worker's start, so that rate() sees the first of these errors
        _ERRORS.add(0, kind="HandlerError")
    _IMAGES.add(sum(reply.images for reply in replies))
    for reply in replies:
        for error in [reply.error] if reply.error else reply.failures:
            _ERRORS.add(kind=type(error).__name__)
    # A document's stages are its networks, and the handler's own work around them.
    by_stage: defaultdict[str, float] = defaultdict(float)
    for name, spent in seconds.items():
        stage = "model" if name in networks else name if name in STAGES else "postprocess"
        by_stage[stage] += spent
    for stage, spent in by_stage.items():
        _SECONDS[stage].observe(spent)
