"""A real server starts with each form of CUDA_VISIBLE_DEVICES. Only nvidia-smi is a stand-in."""

import pytest

from servekit.runtime.cores import available_cores
from tests.foreign import foreign
from tests.support import two_gpus

HANDLER = """
import os

def handle(batch, context):
    seen = f"{os.environ['CUDA_VISIBLE_DEVICES']} {context.system_properties['gpu_id']}"
    return [seen] * len(batch or [])
"""


@pytest.mark.parametrize(("written", "gpu"), [("GPU-bb22", 0), ("NoDevFiles", None)])
def test_a_worker_gets_the_users_value_and_a_gpu_only_if_it_names_one(folder, written, gpu):
    variables = {"PATH": two_gpus(folder), "CUDA_VISIBLE_DEVICES": written}
    with folder.serving(foreign(folder, "one", handler=HANDLER), **variables) as server:
        assert server.client.predict("echo", b"hello") == f"{written} {gpu}"


def test_with_every_gpu_hidden_there_is_a_worker_for_each_core(folder, checkout):
    with folder.serving(
        checkout.archive("resnet18"), PATH=two_gpus(folder), CUDA_VISIBLE_DEVICES="-1"
    ) as server:
        assert server.client.describe("resnet18")["minWorkers"] == available_cores()
