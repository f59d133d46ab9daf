"""The object detectors of transformers and of torchvision, as modules that can be exported."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torchvision
from torchvision.models.detection import ssdlite
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.transforms.functional import to_tensor

from servekit.common.samples import photo
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.weights.architectures import construct
from servekit.packaging.weights.checkpoint_keys import Tensors, plain_name
from servekit.packaging.weights.checkpoints import read_checkpoint
from servekit.packaging.weights.sources import Source
from servekit.runtime.engines.checking import distance
from servekit.runtime.messages import suggest

_MOST_BOXES = 300  # the most that any of torchvision's detectors gives by default
# torchvision sets the batch norms' epsilon to 0 when it loads these detectors' COCO_V1 weights.
_WITHOUT_EPSILON = tuple(
    f"{family}_resnet50_fpn" for family in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
)
_FROM_BACKBONE = "IMAGENET"  # the tag for training that began with only a pretrained backbone
_SAME_FEATURES = 1e-3  # a `distance`


class Queries(torch.nn.Module):
    """Gives a transformers detector's scores, and its boxes as shares of the unpadded input."""

    def __init__(self, model: Any, padded_size: tuple[int, int] | None) -> None:
        super().__init__()
        self.model, self.padded_size = model, padded_size

    def forward(self, pixels: torch.Tensor) -> Any:
        if self.padded_size is None:
            outputs = self.model(pixel_values=pixels)
            return outputs.logits, outputs.pred_boxes
        (height, width), pad = self.padded_size, torch.nn.functional.pad
        borders = 0, width - pixels.shape[3], 0, height - pixels.shape[2]
        mask = pad(torch.ones_like(pixels[:, 0]), borders)
        inputs = {} if "yolos" in self.model.config.model_type else {"pixel_mask": mask.long()}
        outputs = self.model(pixel_values=pad(pixels, borders), **inputs)
        shares = torch.stack([mask[:, 0].mean(1), mask[:, :, 0].mean(1)] * 2, 1)
        return outputs.logits, outputs.pred_boxes / shares[:, None]


class FinalBoxes(torch.nn.Module):
    """Gives a torchvision detector's results as rows of a box, its score and its class."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.most = model, _MOST_BOXES

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        _, results = self.model(list(pixels.unbind(0)))
        rows = pixels.new_zeros([pixels.shape[0], self.most, 6])
        for index, each in enumerate(results):
            classes = each["labels"].to(pixels.dtype)
            found = torch.cat([each["boxes"], each["scores"][:, None], classes[:, None]], 1)
            found = found[: self.most]
            rows[index, : found.shape[0]] = found
        return rows


class _EagerSizes(GeneralizedRCNNTransform):  # type: ignore[misc]
    """As TorchScript, torchvision works out the resized size in 32 bits, and may lose a pixel."""

    def resize(
        self, image: torch.Tensor, target: dict[str, torch.Tensor] | None = None
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor] | None]:
        height, width = image.shape[-2], image.shape[-1]
        scale = min(self.min_size[-1] / min(height, width), self.max_size / max(height, width))
        size = [int(height * scale), int(width * scale)]
        return torch.nn.functional.interpolate(image[None], size, mode="bilinear")[0], target


def sized_as_eager(module: Any) -> Any:
    """Make the module resize as TorchScript to the sizes that it does in Python."""
    if module.transform.fixed_size is None:
        module.transform.__class__ = _EagerSizes
    return module


def load_torchvision_detector(
    entry: NetworkEntry, source: Source, labels: list[str] | None
) -> tuple[Any, list[str]]:
    key = "weights" if source.kind == "torchvision" else "architecture"
    name, _, tag = (getattr(entry.spec, key) or "").rpartition(":")[2].strip().partition(".")
    if name.lower() not in (names := torchvision.models.list_models(torchvision.models.detection)):
        raise entry.error(
            key,
            f"give one of torchvision's detectors, as torchvision:NAME. {suggest(name, names)} "
            "Export any other detector as ONNX.",
        )
    name, create = name.lower(), partial(torchvision.models.get_model, name, weights_backbone=None)
    choices = torchvision.models.get_model_weights(name).__members__
    tags = list(choices) if source.kind == "torchvision" else [*choices, _FROM_BACKBONE]
    if (tag := tag.upper()) and tag not in tags:
        raise entry.error(key, f"{name} has no {tag}. {suggest(tag, tags)}")
    if source.kind == "torchvision":
        weights = choices[tag or "DEFAULT"]
        try:
            module = construct(entry, partial(create, weights=weights), entry.spec.arguments)
        except OSError as error:
            raise entry.error(
                key, f"torchvision could not download {weights.url} ({error})."
            ) from None
        return module, labels or weights.meta["categories"]
    if not labels and source.kind != "random":
        raise entry.error("labels", "a state dict has no labels. List them, the background first.")
    labels = labels or [f"random_{index}" for index in range(91)]
    build = partial(construct, entry, create, entry.spec.arguments | {"num_classes": len(labels)})
    if source.kind == "random":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return build(), labels
    tensors = _own_tensors(entry, source.path)
    module = _loaded(entry, source.path, build, tensors)
    # Pretrained weights freeze the batch norms, which then count no batches.
    is_frozen = not any(each.endswith("num_batches_tracked") for each in tensors)
    if name in _WITHOUT_EPSILON and tag in ("COCO_V1", "DEFAULT"):
        _set_epsilon(module, 0.0)
    elif name in _WITHOUT_EPSILON and is_frozen and not tag:
        _require_origin(entry, name, module)
    return module, labels


def _own_tensors(entry: NetworkEntry, path: Path) -> Tensors:
    tensors = {plain_name(k): v for k, v in read_checkpoint(entry, path).tensors.items()}
    prefixes = sorted({key.partition("backbone.")[0] for key in tensors if "backbone." in key})
    if entry.spec.prefix is not None:
        prefixes = [f"{entry.spec.prefix.rstrip('.')}.".lstrip(".")]
    if len(prefixes) > 1:
        names = ", ".join(each.rstrip(".") for each in prefixes)
        raise entry.error("prefix", f"{path} holds several networks. Name one of: {names}.")
    prefix = prefixes[0] if prefixes else ""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _loaded(entry: NetworkEntry, path: Path, build: Callable[[], Any], tensors: Tensors) -> Any:
    # With a pretrained backbone, the default, SSDLite's last block has 960 channels and not 480.
    # No argument asks for that without a download.
    first_head = tensors.get("head.regression_head.module_list.1.0.0.weight")
    has_full_tail = first_head is not None and len(first_head) == 960

    def full_backbone(**arguments: Any) -> Any:
        return torchvision.models.mobilenet_v3_large(**arguments | {"reduced_tail": False})

    replacing = patch.object(ssdlite, "mobilenet_v3_large", full_backbone)
    with replacing if has_full_tail else nullcontext():
        module = build()
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise entry.error(
            "architecture",
            f"{path} does not fit: {' '.join(str(error).split())[:400]} Check this key and its "
            "`arguments`, and that `labels` starts with the background.",
        ) from None
    return module.eval()


def _set_epsilon(module: Any, value: float) -> None:
    for layer in module.backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eps = value or 1e-37  # torch's own batch norm refuses 0


def _require_origin(entry: NetworkEntry, name: str, module: Any) -> None:
    """Raise if the epsilon matters. COCO_V1 and ImageNet's backbone have the same statistics, so
    a state dict does not show which of them training began with."""
    layers = [each for each in module.backbone.modules() if hasattr(each, "running_var")]
    if any((each.running_var <= 0).any() for each in layers):  # training would have divided by 0
        return
    pixels, features = module.transform.normalize(to_tensor(photo("cat")))[None], []
    for epsilon in (0.0, layers[0].eps):
        _set_epsilon(module, epsilon)
        with torch.inference_mode():
            features.append(module.backbone(pixels)["0"].numpy())
    if not distance(*features) <= _SAME_FEATURES:
        raise entry.error(
            "architecture",
            "a state dict does not say which weights training began with, and that sets the batch "
            f"norms' epsilon. If they were torchvision's COCO_V1 (its DEFAULT), write "
            f"`architecture: torchvision:{name}.COCO_V1`. If only the backbone was pretrained, "
            f"write torchvision:{name}.{_FROM_BACKBONE}.",
        )
