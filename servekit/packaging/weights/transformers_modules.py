"""Models saved by the transformers library, which is an optional extra."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import PreprocessSpec
from servekit.packaging.weights.checkpoint_keys import summarise
from servekit.packaging.weights.loaded import DefaultPreprocessing, LoadedModule
from servekit.runtime.record import Activation

_KINDS = {
    "AutoModelForImageClassification": "classifier",
    "AutoModelForObjectDetection": "detector",
}
_ACTIVATION_OF_PROBLEM: dict[str, Activation] = {
    "multi_label_classification": "sigmoid",
    "regression": "none",
}


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.model(pixel_values=pixels).logits


def load_pretrained(
    entry: NetworkEntry, folder: Path, auto_class: str, may_lack: str | None = None
) -> tuple[Any, Any, list[str]]:
    """The model, its processor, and its missing weights, whose names must start with `may_lack`."""
    try:
        import transformers
    except ImportError:
        raise entry.error(
            "weights", "this is a transformers model. Run `pip install transformers` first."
        ) from None
    logging: Any = transformers.logging  # the build reports what matters of its messages
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    kind = _KINDS.get(auto_class, "backbone")
    try:
        model, report = getattr(transformers, auto_class).from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False
        )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError, AttributeError) as error:
        reason = str(error).splitlines()[0]
        raise entry.error("weights", f"transformers finds no image {kind}: {reason}") from None
    # transformers fills what is missing with random numbers.
    missing = sorted(report["missing_keys"])
    if needed := [key for key in missing if not (may_lack and key.startswith(may_lack))]:
        raise entry.error("weights", f"not a trained {kind}: it lacks {needed[0]}.")
    if unused := sorted(k for k in report["unexpected_keys"] if "num_batches_tracked" not in k):
        entry.say(f"ignored, as transformers ignores them: {summarise(unused)}")
    return model, processor, missing


def load_transformers(entry: NetworkEntry, folder: Path) -> LoadedModule:
    model, processor, _ = load_pretrained(entry, folder, "AutoModelForImageClassification")
    config = model.config
    return LoadedModule(
        _Logits(model),
        processor_preprocessing(processor, is_grey=getattr(config, "num_channels", 3) == 1),
        [config.id2label[index] for index in range(config.num_labels)],
        _ACTIVATION_OF_PROBLEM.get(config.problem_type),
    )


def processor_preprocessing(processor: Any, is_grey: bool) -> DefaultPreprocessing:
    def transform(image: Image.Image) -> Any:
        given = image.convert("L") if is_grey else image
        return processor(given, return_tensors="pt")["pixel_values"][0]

    keys = _geometry(processor) | measure_colours(transform)
    return DefaultPreprocessing(
        PreprocessSpec.model_validate(keys),
        transform,
        f"transformers' {type(processor).__name__}",
        rounding="transformers",
    )


def resample_of(processor: Any) -> str | None:
    resample = getattr(processor, "resample", None)
    return None if resample is None else Image.Resampling(resample).name


def has_antialiasing(transform: Callable[[Image.Image], Any]) -> bool:
    """Whether the transform averages away the noise in an image that is several times too large."""
    side = 4 * max(transform(Image.new("RGB", (64, 64))).shape[1:])
    noise = np.random.default_rng(0).integers(0, 256, (side, side), np.uint8)
    halves = np.array([[0, 255]], np.uint8).repeat(32, axis=1).repeat(64, axis=0)
    noisy, contrast = (transform(Image.fromarray(n).convert("RGB"))[0] for n in (noise, halves))
    # Noise has 0.29 of the range. Picking 4 pixels keeps half of it, and averaging a sixth.
    return bool(noisy.std() < 0.1 * (contrast.max() - contrast.min()))


def _geometry(processor: Any) -> dict[str, object]:
    """The size and crop, by the common processors' rules. Verification catches any other rule."""
    keys: dict[str, object] = {"interpolation": resample_of(processor)}
    sizes, crop_pct = processor.size or {}, getattr(processor, "crop_pct", None)
    shortest = sizes.get("shortest_edge")
    box: list[Any] = [sizes.get("height"), sizes.get("width")]
    if not (shortest or all(box)):
        return keys
    if not getattr(processor, "do_center_crop", False) or not processor.crop_size:
        if shortest and crop_pct:  # ConvNeXt's rule, used by ResNets too
            resize = int(shortest / crop_pct) if shortest < 384 else "stretch"
            return keys | {"size": shortest, "resize": resize}
        return keys | {"size": shortest or box, "resize": shortest or "stretch"}

    keys["size"] = [processor.crop_size["height"], processor.crop_size["width"]]
    if crop_pct and (shortest or box[0] == box[1]):  # PoolFormer's rule
        return keys | {"resize": int((shortest or box[0]) / crop_pct)}
    if shortest:
        scale = 256 / 224 if type(processor).__name__.startswith("Levit") else 1
        return keys | {"resize": int(scale * shortest)}
    return keys | {"resize": [int(side / (crop_pct or 1)) for side in box], "crop": "squash"}


def measure_colours(transform: Callable[[Image.Image], Any]) -> dict[str, object]:
    """Measure the mean, std and channel order by running the processor on flat colours.

    Processors rescale, shift, normalise twice or swap channels, each by settings of its own.
    """

    def centre(colour: str) -> torch.Tensor:
        values: torch.Tensor = transform(Image.new("RGB", (64, 64), colour)).double()
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    try:
        black, white, red = map(centre, ("black", "white", "red"))
    except Exception:  # the YAML then has to give them, and verification reports the failure
        return {}
    std = 1 / (white - black)
    channels = "grey" if len(std) == 1 else "bgr" if (red - black).argmax() == 2 else "rgb"
    order = -1 if channels == "bgr" else 1
    return {
        "mean": [float(f"{each:.6g}") + 0.0 for each in (-black * std).tolist()[::order]],
        "std": [float(f"{each:.6g}") for each in std.tolist()[::order]],
        "channels": channels,
    }
