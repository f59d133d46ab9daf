"""Build the baseline, model_store/stockN.mar: TorchServe's own image_classifier on ResNet-18.

    make .venv/.dev-installed
    .venv/bin/python scripts/stock_archive.py N [N...]

N is the batch size. It runs resnet18's weights eagerly in fp32, and `servekit serve` gives each
worker one thread. Send it RGB files only: one greyscale JPEG fails its whole batch.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch

from servekit.build.labels import imagenet_labels
from servekit.project import Project

WEIGHTS = "hf-hub:timm/resnet18.a1_in1k"
MODEL_FILE = """
from timm.models.resnet import BasicBlock, ResNet

class ResNet18(ResNet):
    def __init__(self):
        super().__init__(BasicBlock, (2, 2, 2, 2))
"""


def build(name: str, batch_size: int, folder: Path) -> Path:
    torch.save(timm.create_model(WEIGHTS, pretrained=True).state_dict(), folder / "weights.pth")
    (folder / "model.py").write_text(MODEL_FILE)
    (folder / "index_to_name.json").write_text(json.dumps(dict(enumerate(imagenet_labels()))))
    settings = {"batchSize": batch_size, "maxBatchDelay": 2, "jobQueueSize": 256}
    (folder / "config.yaml").write_text(json.dumps(settings))
    (folder / "temp").mkdir()
    arguments = (
        f"--model-name {name} --version 1 --handler image_classifier --model-file model.py "
        "--serialized-file weights.pth --extra-files index_to_name.json --config-file config.yaml"
    )
    subprocess.run(
        [sys.executable, "-Wignore", "-m", "model_archiver.model_packaging", *arguments.split()],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "temp")},
        check=True,
    )
    return folder / f"{name}.mar"


def main(batch_sizes: list[int]) -> None:
    Project().store.mkdir(exist_ok=True)
    for size in batch_sizes:
        with tempfile.TemporaryDirectory() as work:
            archive = build(f"stock{size}", size, Path(work))
            print(shutil.move(archive, Project().store / archive.name))


if __name__ == "__main__":
    if not sys.argv[1:] or not all(each.isdecimal() and int(each) for each in sys.argv[1:]):
        sys.exit(__doc__)
    main([int(each) for each in sys.argv[1:]])
