"""Count the JPEGs whose best score moves when they are decoded at a reduced scale.

    python -m loadtests.benchmarks.reduced_decoding PHOTOS CAMERA_PHOTOS

The reference is timm's own pipeline for ResNet-18 in fp32, on a full decode. Web photos are seldom
large enough to be reduced, so each camera photo is also cropped and saved at 60 sizes.
"""

import io
import math
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps

from servekit.common.input_files import image_files
from servekit.common.terminal import say
from servekit.runtime.engines.torch_engine import Normaliser
from servekit.runtime.media import fitting, images
from servekit.runtime.record import Preprocess

_MEGAPIXELS, _CROPS, _LIMIT = 120, 60, 0.03
_NETWORK = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
_CONFIG = timm.data.resolve_model_data_config(_NETWORK)
_RECIPE = Preprocess(
    height=224,
    width=224,
    resize=int(224 / _CONFIG["crop_pct"]),
    **{key: _CONFIG[key] for key in ("interpolation", "mean", "std")},
)


def crops(files: Iterable[Path]) -> Iterator[bytes]:
    rng = random.Random(2)
    for file in files:
        whole = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        for _ in range(_CROPS):
            width, height = (round(side * rng.uniform(0.6, 1)) for side in whole.size)
            left, top = rng.randint(0, whole.width - width), rng.randint(0, whole.height - height)
            scale = math.exp(rng.uniform(math.log(0.5), math.log(3)))
            part = whole.crop((left, top, left + width, top + height))
            part = part.resize((round(width * scale), round(height * scale)))
            part.save(saved := io.BytesIO(), "JPEG", quality=rng.randint(75, 95))
            yield saved.getvalue()


@torch.inference_mode()
def report(name: str, files: Iterable[bytes]) -> None:
    transform, changes, reduced, relabelled = timm.data.create_transform(**_CONFIG), [], 0, 0
    for data in files:
        full, small = (
            images.decode(images.open_image(data, _MEGAPIXELS), _MEGAPIXELS, side)
            for side in (None, fitting.side_needed(_RECIPE))
        )
        pixels = Normaliser(_RECIPE)(torch.tensor(fitting.fit(small.image, _RECIPE)))
        batch = torch.stack([transform(full.image), pixels.permute(2, 0, 1)])
        scores, labels = _NETWORK(batch).softmax(1).max(1)
        changes.append(float(abs(scores[0] - scores[1])))
        reduced += small.scale < 1
        relabelled += bool(labels[0] != labels[1])
    say(
        f"{name}: {len(changes)} files, {reduced} reduced, {np.sum(np.array(changes) > _LIMIT)} "
        f"moved by over {_LIMIT}, at most {max(changes):.3f}, {relabelled} with another label"
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    web, camera = (image_files(Path(each)) for each in sys.argv[1:])
    report("photos", map(Path.read_bytes, web))
    report("camera photos", map(Path.read_bytes, camera))
    report("crops of the camera photos", crops(camera))
