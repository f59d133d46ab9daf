"""A detector that really works: it boxes the pure red, green and blue pixels of its input."""

import warnings

import onnx
import torch
from PIL import Image, ImageDraw

from tests.support import COLOURS

SIZE = 96
LAYOUTS = ("yolo columns", "yolo rows", "yolo with objectness", "final")


class ColourFinder(torch.nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout, self.mix = layout, torch.nn.Conv2d(3, 3, 1, bias=False)
        self.mix.weight.data = (2 * torch.eye(3) - 1)[..., None, None]

    def forward(self, pixels):
        is_colour = (self.mix(pixels) > 0.5).float()
        places, edges = torch.arange(SIZE).float(), []
        for present in (is_colour.amax(2), is_colour.amax(3)):
            edges += [SIZE - (present * (SIZE - places)).amax(2), (present * (places + 1)).amax(2)]
        left, right, top, bottom = edges
        found = is_colour.amax((2, 3))
        if self.layout == "final":
            classes = torch.arange(3).float() + 0 * found
            return torch.stack([left, top, right, bottom, 0.9 * found, classes], 2)
        box = torch.stack([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top], 2)
        scores = found[..., None] * torch.eye(3)
        # A real YOLO has many boxes for each object, and boxes all over the image.
        copies = [(box + 0.5 * n, (0.9 - 0.1 * n) * scores) for n in range(3)]
        copies.append((0 * box + SIZE - 4, 0 * scores + 0.0001))
        boxes, scores = (torch.cat(each, 1) for each in zip(*copies, strict=True))
        if self.layout == "yolo with objectness":
            best = scores.amax(2, keepdim=True)
            return torch.cat([boxes, best, scores / (best + 1e-9)], 2)
        rows = torch.cat([boxes, scores], 2)
        return rows.transpose(1, 2) if self.layout == "yolo columns" else rows


class Changed(torch.nn.Module):
    """A ColourFinder whose output goes through a function."""

    def __init__(self, layout, change):
        super().__init__()
        self.finder, self.change = ColourFinder(layout), change

    def forward(self, pixels):
        return self.change(self.finder(pixels))


def save_onnx(module, path, size=SIZE, free_axes=(), **metadata):
    keys = {"input_names": ["images"], "dynamic_axes": {"images": list(free_axes)}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(1, 3, size, size),), path, dynamo=False, **keys)
    onnx.helper.set_model_props(model := onnx.load(path), {k: str(v) for k, v in metadata.items()})
    onnx.save(model, path)


def define_finder(folder, name="finder", layout=LAYOUTS[0], network=None, **keys):
    save_onnx(ColourFinder(layout), folder.root / f"{name}.onnx", names=dict(enumerate(COLOURS)))
    folder.define(name, {"weights": f"{name}.onnx"} | (network or {}), handler="detector", **keys)


def scene(size, **boxes):
    image = Image.new("RGB", size, "white")
    for colour, (left, top, right, bottom) in boxes.items():
        fill = tuple(255 * (each == colour) for each in COLOURS)
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), fill)
    return image
