"""Loading weights as a network that gives an image's features, pooled as the weights pool them."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch

from servekit.common.samples import photo
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.weights.architectures import remove_head
from servekit.packaging.weights.loaded import LoadedModule
from servekit.packaging.weights.modules import load_module
from servekit.packaging.weights.sources import Source
from servekit.packaging.weights.state_dicts import load_features
from servekit.packaging.weights.transformers_modules import load_pretrained, processor_preprocessing


class _Pooled(torch.nn.Module):
    def __init__(self, model: Any, has_pooler: bool) -> None:
        super().__init__()
        self.model, self.has_pooler = model, has_pooler

    def forward(self, pixels: torch.Tensor) -> Any:
        if hasattr(self.model, "get_image_features"):  # CLIP's, which match its text's vectors
            features = self.model.get_image_features(pixel_values=pixels)
            return getattr(features, "pooler_output", features)
        outputs = self.model(pixel_values=pixels)
        if "image_embeds" in outputs:  # the same, from CLIP's image half alone
            return outputs.image_embeds
        if self.has_pooler:
            return outputs.pooler_output.flatten(1)
        return outputs.last_hidden_state[:, 0]


def load_backbone(entry: NetworkEntry, source: Source) -> LoadedModule:
    if source.kind == "transformers":
        return _transformers(entry, source.path.parent)
    if source.kind == "state_dict":
        return load_features(entry, source.path)
    loaded = load_module(entry, source, None)
    if source.kind == "timm" and not loaded.labels and _ends_in_projection(loaded.module):
        entry.say("pooling: the projection that matches the text's vectors")
    else:
        remove_head(entry, loaded.module)
    return replace(loaded, labels=None)


def _ends_in_projection(module: Any) -> bool:
    """Whether this is the image half of CLIP or its kin, whose projection timm loads as the last
    layer. Fine-tuning for classes gives that layer another width, and a bias."""
    config = module.pretrained_cfg
    name = config["architecture"]
    if not module.num_classes or not re.search("clip|pe_core", f"{name}.{config.get('tag')}"):
        return False
    published = map(timm.get_pretrained_cfg, timm.list_pretrained(f"{name}.*"))
    widths = {each.num_classes for each in published if "ft_in" not in each.tag} - {1000}
    bias = getattr(module.get_classifier(), "bias", None)
    return module.num_classes in widths or bias is None or not bias.any()


def _transformers(entry: NetworkEntry, folder: Path) -> LoadedModule:
    # A classifier's checkpoint has no pooler, and reads the class token.
    saved_as = json.loads((folder / "config.json").read_bytes()).get("architectures") or [""]
    is_projected = saved_as[0].endswith("VisionModelWithProjection")  # AutoModel would drop that
    model_class = saved_as[0] if is_projected else "AutoModel"
    model, processor, missing = load_pretrained(entry, folder, model_class, may_lack="pooler.")
    default = processor_preprocessing(processor, getattr(model.config, "num_channels", 3) == 1)
    if is_projected or hasattr(model, "get_image_features"):
        entry.say("pooling: the model's image features")
        return LoadedModule(_Pooled(model, True), default)
    assert default.transform
    with torch.inference_mode():
        outputs = model.eval()(pixel_values=default.transform(photo("cat"))[None])
    has_pooler = not missing and getattr(outputs, "pooler_output", None) is not None
    has_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())
    is_masked = hasattr(model.config, "mask_ratio")  # it hides patches at random
    if is_masked or not (has_pooler or has_token):
        raise entry.error(
            "weights",
            f"{type(model).__name__} has no pooled output to serve. Pool its tokens in a module "
            "of your own, and export that as .pt2.",
        )
    entry.say(f"pooling: {'the pooler output' if has_pooler else 'the class token'}")
    return LoadedModule(_Pooled(model, has_pooler), default)
