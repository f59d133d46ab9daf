"""Triton, with one Python model that decodes an upload once and runs every member on it.

That is less work than an ensemble does, since no tensor passes between models.
"""

import json
import sys
from pathlib import Path

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

from loadtests.pipelines.engine import Member, prepare, recipe_of
from servekit.runtime.cores import available_cores
from servekit.runtime.types import NDArray


def main(port: str, workspace: str, *folders: str) -> None:
    cores, recipe = available_cores(), recipe_of(Path(folders[0]))
    members = [Member(Path(each), streams=cores) for each in folders]

    def infer(image: NDArray) -> dict[str, NDArray]:
        rows = [prepare(file, recipe) for file in image[:, 0]]
        results = zip(*(member(rows) for member in members), strict=True)
        return {"result": np.array([[json.dumps(each).encode()] for each in results], object)}

    listeners = TritonConfig(
        http_address="127.0.0.1", http_port=int(port), allow_grpc=False, allow_metrics=False
    )
    with Triton(config=listeners, workspace=workspace) as triton:
        triton.bind(
            model_name="all",
            infer_func=[batch(infer) for _ in range(cores)],
            inputs=[Tensor(name="image", dtype=object, shape=(1,))],
            outputs=[Tensor(name="result", dtype=object, shape=(1,))],
            config=ModelConfig(
                max_batch_size=4, batcher=DynamicBatcher(max_queue_delay_microseconds=1000)
            ),
        )
        triton.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
