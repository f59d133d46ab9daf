"""The variants that a build can make, and timing them."""

import statistics
import time

from servekit.runtime.engines import Engine
from servekit.runtime.record import Variant
from servekit.runtime.types import NDArray

TORCH_FP32 = Variant(engine="torch", precision="fp32")
OPENVINO_FP32 = Variant(engine="openvino", precision="fp32")
OPENVINO_BF16 = Variant(engine="openvino", precision="bf16")
OPENVINO_INT8 = Variant(engine="openvino", precision="int8")

NO_BF16 = "this CPU has no bf16, so bf16 can't be checked here and is left out"

_ROUNDS, _FEWEST_ROUNDS = 9, 3
_SECONDS = 10


def time_in_turns(
    engines: dict[Variant, Engine], inputs: tuple[NDArray, ...]
) -> dict[Variant, float]:
    """Each engine's median milliseconds. Taking turns spreads noise over all engines alike."""
    samples: dict[Variant, list[float]] = {variant: [] for variant in engines}
    deadline = time.monotonic() + _SECONDS
    for done in range(_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for variant, engine in engines.items():
            start = time.perf_counter()
            engine.run(*inputs)
            samples[variant].append((time.perf_counter() - start) * 1000)
    return {variant: statistics.median(times) for variant, times in samples.items()}
