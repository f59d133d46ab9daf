"""Recipes against the libraries' own transforms, and the build's check of a recipe."""

import pytest
import timm
import torch
import transformers
from torchvision import transforms

from servekit.common.samples import photo
from servekit.packaging.export.preprocessing.verification import find_difference, verified_recipe
from servekit.packaging.weights.architectures import timm_preprocessing
from servekit.packaging.weights.transformers_modules import processor_preprocessing
from servekit.runtime.engines.torch_engine import Normaliser
from servekit.runtime.media.fitting import fit
from servekit.runtime.record import Preprocess
from tests.weights import SMALL, network_entry, timm_transform

MEAN, STD = (0.6, 0.5, 0.3), (0.2, 0.3, 0.4)
SQUARE = {"height": 48, "width": 48}


def recipe_for(folder, default, **preprocess):
    network = {"weights": "random", "preprocess": preprocess or None}
    return verified_recipe(network_entry(folder, network, print), default)


def assert_same_inputs(recipe, transform):
    """Compare on other photos than those that the build checks."""
    rocket = photo("rocket")
    for image in (rocket, rocket.crop((200, 0, 413, 427)), photo("galaxies").resize((97, 33))):
        ours = Normaliser(recipe)(torch.tensor(fit(image, recipe))).permute(2, 0, 1)
        assert ours.shape == (expected := transform(image)).shape
        assert (ours - expected).abs().mean() < 0.3 / 255 / min(recipe.std)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 56}, "crop_size": SQUARE}),
        ("MobileViT", {}),  # whose crop is larger than the resized image
        ("EfficientNet", {"size": SQUARE, "resample": 0, "image_std": STD}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"do_center_crop": True, "include_top": False, "resample": 0}),
        ("Levit", {}),
        ("DeiT", {}),
        ("PoolFormer", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {}),
        ("ViT", {"size": {"height": 32, "width": 48}, "do_rescale": False}),
        ("Bit", {}),
        ("MobileNetV2", {}),
    ],
)
def test_transformers_processors(folder, name, settings):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    recipe = recipe_for(folder, processor_preprocessing(processor, is_grey=False))
    assert_same_inputs(recipe, lambda image: processor(image, return_tensors="pt").pixel_values[0])


@pytest.mark.parametrize("size", [(64, 64), (48, 80)])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timms_crop_modes(folder, mode, crop_pct, size):
    config = {"crop_mode": mode, "crop_pct": crop_pct, "input_size": (3, *size), "mean": MEAN}
    module = timm.create_model(SMALL, pretrained_cfg_overlay=config)
    assert_same_inputs(recipe_for(folder, timm_preprocessing(module)), timm_transform(module))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({}, None),
        ({"channels": "bgr"}, "channel order"),
        ({"mean": (0.5, 0.5, 0.3)}, "mean or std"),
        ({"interpolation": "bicubic"}, "the transform's is bilinear"),
        ({"rounding": "transformers"}, "one pixel off"),
        ({"resize": 255}, "resizing or cropping"),
        ({"resize": "stretch"}, "resizing or cropping"),
        ({"height": 200}, "the size differs"),
    ],
)
def test_the_check_names_a_difference(mistake, words):
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    right = {"height": 224, "width": 224, "resize": 256, "interpolation": "bilinear"}
    recipe = Preprocess(**right | {"mean": MEAN, "std": STD} | mistake)
    difference = find_difference(recipe, transform)
    assert words in difference if words else difference is None


def test_nearest_takes_the_pixels_that_pillow_takes(folder):
    module = timm.create_model(SMALL, pretrained_cfg_overlay={"interpolation": "nearest"})
    assert_same_inputs(recipe_for(folder, timm_preprocessing(module)), timm_transform(module))


@pytest.mark.parametrize(
    ("given", "resize", "crop"),
    [
        ({"resize": 80}, 80, "center"),
        ({"resize": "stretch"}, "stretch", "center"),
        ({"resize": [70, 90]}, (70, 90), "squash"),
        ({"size": 32}, (40, 40), "squash"),
        ({"resize": 64, "crop": "border"}, (64, 64), "border"),
        ({"resize": 60, "crop": "center"}, 60, "center"),
    ],
)
def test_the_yaml_overrides_the_weights(folder, given, resize, crop):
    config = {"crop_mode": "squash", "crop_pct": 0.8, "input_size": (3, 64, 64)}
    own = timm_preprocessing(timm.create_model(SMALL, pretrained_cfg_overlay=config))
    recipe = recipe_for(folder, own, **given)
    assert (recipe.resize, recipe.crop) == (resize, crop)
