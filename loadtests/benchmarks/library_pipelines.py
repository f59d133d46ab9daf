"""Compare a built detector or embedder with transformers' own pipeline, on the same cores.

    python -m loadtests.benchmarks.library_pipelines MODEL REPOSITORY IMAGES

Both read each image once, from its bytes, in random order. A detector's folder needs true boxes.
"""

import io
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from servekit.bench.analysis.stats import paired_ratio
from servekit.common.input_files import image_files
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project
from servekit.common.terminal import say, warn
from servekit.runtime.cores import available_cores
from servekit.tasks.detector.datasets import read_boxes
from servekit.tasks.detector.scoring import Box, MeanAveragePrecision, detections_in, matched_share
from servekit.tasks.registry import task_of


def library_result(pipeline: Any, data: bytes) -> Any:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    if pipeline.task != "object-detection":
        return {"embedding": pipeline(image, pool=True)[0]}
    found = [
        each | {"box": list(each["box"].values())} for each in pipeline(image, threshold=0.001)
    ]
    return {"width": image.width, "height": image.height, "detections": found}


def has_match(box: Box, others: list[Box]) -> bool:
    alike = [each for each in others if abs(each.score - box.score) <= 0.05]
    return matched_share([box], alike)[0] > 0


def main(name: str, repository: str, folder: Path) -> None:
    model = LoadedArchive(Project().archive_path(name))
    task, files = task_of(model.record), image_files(folder)
    torch.set_num_threads(available_cores())
    kind: Any = "image-feature-extraction" if task.has_vectors else "object-detection"
    pipeline, options = transformers.pipeline(kind, repository), task.scoring_options
    sides: list[Callable[[bytes], Any]] = [
        lambda data: model.answer([data], **options)[0],
        lambda data: library_result(pipeline, data),
    ]
    results: list[dict[Path, Any]] = [{}, {}]
    seconds: list[dict[Path, float]] = [{}, {}]
    for file in [files[0], *files]:  # the first is a warm-up
        for side in random.sample(range(2), 2):
            data, began = file.read_bytes(), time.perf_counter()
            results[side][file] = sides[side](data)
            seconds[side][file] = time.perf_counter() - began
    own, theirs = ([*each.values()] for each in seconds)
    say(f"{name} on {model.pipeline.handler.networks['model']}, {len(files)} images")
    say(f"seconds an image: {np.mean(own):.3f}, and the library's {np.mean(theirs):.3f}")
    say(f"speed over the library's: {paired_ratio(theirs, own).describe('.2f')}")
    if task.has_vectors:
        cosines = [task.agreement(results[0][file], results[1][file]) for file in files]
        say(f"cosine with the library's: mean {np.mean(cosines):.4f}, least {min(cosines):.4f}")
        return
    pairs = [[detections_in(side[file]) for side in results] for file in files]
    matches = [has_match(box, own) for own, theirs in pairs for box in theirs if box.score >= 0.5]
    say(f"of the library's {len(matches)} boxes over 0.5, {sum(matches)} have a match")
    truths = read_boxes(folder, list(pipeline.model.config.id2label.values()), warn)
    ours, library = (MeanAveragePrecision(truths, each) for each in results)
    say(f"mAP {ours.value:.4f}, and the library's {library.value:.4f}")
    say(f"paired difference: {ours.minus(library).describe('+.4f')}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
