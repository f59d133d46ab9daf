"""Weights to a torch module, with the preprocessing and labels that come with them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from safetensors.torch import load_file

from servekit.build.labels import imagenet_labels
from servekit.build.model_file import NetworkEntry
from servekit.build.schema import PreprocessSpec
from servekit.build.sources import Source
from servekit.runtime.wording import suggest

_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


@dataclass
class Loaded:
    module: torch.nn.Module
    preprocess: PreprocessSpec
    labels: list[str] | None


def load_module(entry: NetworkEntry, source: Source, labels: list[str] | None) -> Loaded:
    """`labels` are the user's own, which set the size of an architecture's last layer."""
    if source.kind == "timm":
        return _timm_folder(entry, source.path.parent)
    if source.kind == "transformers":
        from servekit.build.transformers_modules import load_transformers

        return load_transformers(entry, source.path.parent)
    if source.kind == "torchvision":
        return _torchvision_weights(entry)
    if source.kind == "random":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return _architecture(entry, labels or [f"random_{index}" for index in range(1000)])
    if labels is None:
        raise entry.error(
            "labels", "a state dict has no labels. Name a file with one a line, or use `imagenet`."
        )
    loaded = _architecture(entry, labels)
    _load_state(entry, loaded.module, source.path, len(labels))
    return loaded


def _timm_folder(entry: NetworkEntry, folder: Path) -> Loaded:
    module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    config = module.pretrained_cfg
    if entry.spec.architecture not in (None, config["architecture"]):
        raise entry.error(
            "architecture", f"these weights are a {config['architecture']}. Remove this key."
        )
    labels = config.get("label_names")
    if isinstance(labels, dict):
        labels = [labels[key] for key in sorted(labels, key=int)]
    if labels is None and (subset := timm.data.infer_imagenet_subset(module)):
        labels = imagenet_labels(subset)
    return Loaded(module, _timm_preprocess(module), labels)


def _timm_preprocess(module: Any) -> PreprocessSpec:
    config = timm.data.resolve_model_data_config(module)
    _, height, width = config["input_size"]
    squashed = config["crop_mode"] == "squash"
    return PreprocessSpec.model_validate(
        {
            "size": [height, width],
            "resize": "stretch" if squashed else int(min(height, width) / config["crop_pct"]),
            "interpolation": config["interpolation"],
            "mean": list(config["mean"]),
            "std": list(config["std"]),
        }
    )


def _torchvision_weights(entry: NetworkEntry) -> Loaded:
    name, _, tag = entry.spec.weights.partition(":")[2].strip().partition(".")
    choices = _torchvision_choices(entry, "weights", name)
    tag = tag.upper() or "DEFAULT"
    if tag not in choices.__members__:
        raise entry.error("weights", f"{name} has no {tag}. {suggest(tag, choices.__members__)}")
    weights = choices[tag]
    try:
        module = torchvision.models.get_model(name, weights=weights)
    except OSError as error:
        raise entry.error(
            "weights",
            f"torchvision could not download {weights.url} ({error}). Check the network, or put "
            f"that file in {Path(torch.hub.get_dir(), 'checkpoints')}.",
        ) from None
    return Loaded(module, _torchvision_preprocess(weights), imagenet_labels())


def _torchvision_choices(entry: NetworkEntry, key: str, name: str) -> Any:
    names = torchvision.models.list_models(torchvision.models)
    if name.lower() not in names:
        raise entry.error(key, f"torchvision has no classifier {name!r}. {suggest(name, names)}")
    return torchvision.models.get_model_weights(name)


def _torchvision_preprocess(weights: Any) -> PreprocessSpec:
    transform = weights.transforms()
    return PreprocessSpec.model_validate(
        {
            "size": transform.crop_size[0],
            "resize": transform.resize_size[0],
            "interpolation": transform.interpolation.value,
            "mean": transform.mean,
            "std": transform.std,
        }
    )


def _architecture(entry: NetworkEntry, labels: list[str]) -> Loaded:
    if entry.spec.architecture is None:
        raise entry.error(
            "architecture",
            "these weights need one: a timm name such as resnet18, or torchvision:NAME.",
        )
    library, _, name = entry.spec.architecture.lower().rpartition(":")
    if library == "torchvision":
        weights = _torchvision_choices(entry, "architecture", name).DEFAULT
        module = torchvision.models.get_model(name, num_classes=len(labels))
        return Loaded(module, _torchvision_preprocess(weights), labels)
    if library not in ("", "timm") or not timm.is_model(name):
        raise entry.error(
            "architecture",
            f"timm has no {entry.spec.architecture!r}. {suggest(name, timm.list_models())}",
        )
    module = timm.create_model(name, num_classes=len(labels))
    return Loaded(module, _timm_preprocess(module), labels)


def _load_state(entry: NetworkEntry, module: torch.nn.Module, path: Path, classes: int) -> None:
    try:
        if path.suffix.lower() == ".safetensors":
            state: Any = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)  # runs no pickled code
        state = dict(next((state[key] for key in _CHECKPOINT_KEYS if key in state), state))
    except Exception as error:  # pickle, zip and safetensors each raise their own
        raise entry.error(
            "weights",
            f"{path} is not a plain state dict ({type(error).__name__}). Save one with "
            "torch.save(model.state_dict(), path), or export the model as .pt2.",
        ) from None

    expected = module.state_dict()
    for prefix in _WRAPPER_PREFIXES:
        if not expected.keys() & state.keys():
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:200]
        raise entry.error(
            "architecture",
            f"{path} does not fit a {entry.spec.architecture} with {classes} labels. Check both "
            f"keys. torch says: {detail}",
        ) from None
