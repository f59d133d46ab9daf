"""The Open Inference Protocol's metadata, and Triton's configuration and repository index."""

from collections.abc import Sequence

from servekit import __version__
from servekit.api.served import Json, ServedModel
from servekit.front.reports import Availability

_PLATFORM = "torchserve_mar"  # the protocol names a platform as <project>_<format>
# Triton's state and reason. A sleeping model is ready, because a request wakes it.
_INDEX_STATES = {
    Availability.READY: ("READY", ""),
    Availability.ASLEEP: ("READY", "asleep"),
    Availability.LOADING: ("LOADING", ""),
    Availability.FAILED: ("UNAVAILABLE", "failed"),
}


def server_metadata() -> Json:
    """perf_analyzer asks for statistics only if `extensions` lists them."""
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "servekit", "version": __version__, "extensions": extensions}


def model_metadata(model: ServedModel, versions: Sequence[str]) -> Json:
    metadata = {"name": model.name, "versions": versions, "platform": _PLATFORM, **model.tensors}
    return metadata | ({"warnings": model.warnings} if model.warnings else {})


def model_config(model: ServedModel) -> Json:
    """Return Triton's ModelConfig as JSON.

    Above 0, `max_batch_size` would mean that every tensor has a first axis of rows, up to that
    many. Options have no such axis, and batches count requests, so it is 0 and `dims` are whole.
    """
    return {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": "torchserve",
        "max_batch_size": 0,
        "input": [_config_tensor(each) for each in model.tensors["inputs"]],
        "output": [_config_tensor(each) for each in model.tensors["outputs"]],
        "parameters": {"batchSize": {"string_value": str(model.batch_size)}},
    }


def repository_index(models: Sequence[ServedModel]) -> list[Json]:
    return [_index_entry(model) for model in sorted(models, key=lambda each: each.name)]


def _config_tensor(tensor: Json) -> Json:
    datatype = "STRING" if tensor["datatype"] == "BYTES" else tensor["datatype"]
    config = {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": tensor["shape"]}
    return config | ({"optional": tensor["optional"]} if "optional" in tensor else {})


def _index_entry(model: ServedModel) -> Json:
    state, reason = _INDEX_STATES[model.state]
    return {"name": model.name, "version": model.version, "state": state, "reason": reason}
