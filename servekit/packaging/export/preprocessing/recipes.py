"""A network's preprocessing recipe: what its weights say, overridden by what the YAML says."""

from typing import Literal

from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import PreprocessSpec
from servekit.packaging.weights.loaded import DefaultPreprocessing
from servekit.runtime.record import Channels, Crop, Preprocess

Resize = int | tuple[int, int] | Literal["stretch"]


def resolve_recipe(entry: NetworkEntry, default: DefaultPreprocessing) -> Preprocess:
    spec, given = default.spec, entry.spec.preprocess or PreprocessSpec()
    if given.antialias is not None:
        raise entry.error("preprocess", "only a detector takes `antialias`. Remove it.")
    channels = _channels(entry, spec.channels, given.channels)
    size, mean, std = given.size or spec.size, given.mean or spec.mean, given.std or spec.std
    colour = "mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]"
    example = "mean: 0.5, std: 0.5" if channels == "grey" else colour
    if size is None or mean is None or std is None:
        needed = "mean and std"
        if size is None:
            needed, example = f"size, {needed}", f"size: 224, {example}"
        raise entry.error(
            "preprocess",
            f"these weights don't say their {needed}. Add what training used, such as "
            f"`preprocess: {{{example}}}`.",
        )
    if channels == "grey" and len(set(mean)) + len(set(std)) > 2:
        raise entry.error(
            "preprocess",
            "the network takes one channel, so its mean and std are one number each. Add what "
            f"training used, such as `preprocess: {{{example}}}`.",
        )
    resize, crop = _resizing(entry, spec, given, size)
    interpolation = given.interpolation or spec.interpolation or "bilinear"
    crops_otherwise = default.rounding == "transformers" and resize != "stretch"
    return Preprocess(
        height=size[0],
        width=size[1],
        resize=resize,
        crop=crop,
        rounding=default.rounding if interpolation == "nearest" or crops_otherwise else None,
        interpolation=interpolation,
        mean=mean,
        std=std,
        channels=channels,
    )


def _channels(entry: NetworkEntry, default: Channels | None, given: Channels | None) -> Channels:
    if default and given and (default == "grey") != (given == "grey"):
        count = "one channel" if default == "grey" else "three channels"
        raise entry.error("preprocess", f"the network takes {count}. Remove `channels`.")
    return given or default or "rgb"


def _resizing(
    entry: NetworkEntry, default: PreprocessSpec, given: PreprocessSpec, size: tuple[int, int]
) -> tuple[Resize, Crop]:
    resize: Resize
    crop: Crop
    if given.resize:  # it means what torchvision's Resize means, whatever the weights' crop mode
        resize = given.resize
        crop = given.crop or ("center" if isinstance(resize, int) else "squash")
        if isinstance(resize, int) and resize < min(size) and given.crop is None:
            raise entry.error(
                "preprocess",
                f"resize must be at least the size, {min(size)}. If training padded the image "
                "with black, add `crop: center`.",
            )
    else:
        resize = _at_size(default, size)
        crop = given.crop or default.crop or ("squash" if resize == "stretch" else "center")
    if resize == "stretch" or (resize == min(size) and not (given.resize or default.resize)):
        resize = min(size) if crop == "center" else size
    if crop != "center" and isinstance(resize, int):
        resize = (resize, resize)
    return ("stretch", "center") if crop == "squash" and resize == size else (resize, crop)


def _at_size(default: PreprocessSpec, size: tuple[int, int]) -> Resize:
    """Scale the default `resize` to another input size, keeping the crop's share of the image."""
    if default.resize is None or default.size is None or default.resize == "stretch":
        return default.resize or min(size)
    if isinstance(default.resize, int):
        return default.resize * min(size) // min(default.size)
    (height, width), old = default.resize, default.size
    return height * size[0] // old[0], width * size[1] // old[1]


def describe_recipe(recipe: Preprocess) -> str:
    if recipe.resize == "stretch":
        fitting = "stretch to"
    elif isinstance(recipe.resize, int):
        pads = recipe.resize < min(recipe.height, recipe.width)
        fitting = f"resize to {recipe.resize}, {'pad with black and crop' if pads else 'crop'}"
    else:
        fitting = {
            "center": "resize to cover {} x {}, crop",
            "squash": "stretch to {} x {}, crop",
            "border": "resize to fit in {} x {}, pad with the mean and crop",
        }[recipe.crop].format(*recipe.resize)
    channels = {"rgb": "", "bgr": ", then to BGR", "grey": ", in grey"}[recipe.channels]
    mean, std = list(recipe.mean[: recipe.depth]), list(recipe.std[: recipe.depth])
    size = f"{recipe.height} x {recipe.width}"
    return f"{recipe.interpolation} {fitting} {size}, mean {mean}, std {std}{channels}"
