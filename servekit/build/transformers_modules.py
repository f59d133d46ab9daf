"""Image classifiers saved by the transformers library, which is an optional extra."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image

from servekit.build.model_file import NetworkEntry
from servekit.build.modules import Loaded
from servekit.build.schema import PreprocessSpec


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.model(pixel_values=pixels).logits


def load_transformers(entry: NetworkEntry, folder: Path) -> Loaded:
    try:
        import transformers
    except ImportError:
        raise entry.error(
            "weights", "this is a transformers model. Run `pip install transformers` first."
        ) from None
    try:
        model, report = transformers.AutoModelForImageClassification.from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False
        )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError) as error:
        reason = str(error).splitlines()[0]
        raise entry.error("weights", f"not an image classifier that we read: {reason}") from None
    # transformers fills what is missing with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise entry.error("weights", f"not a trained classifier: it lacks {missing[0]}.")
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    return Loaded(_Logits(model), _preprocess(processor), labels)


def _preprocess(processor: Any) -> PreprocessSpec:
    shortest = processor.size.get("shortest_edge")
    side = shortest or processor.size["height"]
    size, resize = [side, shortest or processor.size["width"]], shortest or "stretch"
    if shortest and getattr(processor, "crop_pct", None):  # ConvNeXt's rule, used by ResNets too
        resize = int(shortest / processor.crop_pct) if shortest < 384 else "stretch"
    elif getattr(processor, "do_center_crop", False):
        size, resize = [processor.crop_size["height"], processor.crop_size["width"]], side
    return PreprocessSpec.model_validate(
        {
            "size": size,
            "resize": resize,
            "interpolation": Image.Resampling(processor.resample).name,
            "mean": list(processor.image_mean) if processor.do_normalize else 0,
            "std": list(processor.image_std) if processor.do_normalize else 1,
        }
    )
