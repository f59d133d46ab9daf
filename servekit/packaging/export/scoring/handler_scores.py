"""Checking that a handler does not put a softmax over outputs that need something else."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from servekit.packaging.export.recorder import Recorder
from servekit.packaging.export.scoring.activations import is_one_row_each, read_activation
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.runtime.engines import Engine
from servekit.runtime.record import ACTIVATION_FILE, EXAMPLE_FILE, NETWORKS_DIR, Record
from servekit.runtime.types import NDArray

_ROUNDING = 1e-4  # of a reply's scores


def check_handler_scores(
    entry: NetworkEntry, stage: Path, record: Record, opened: Mapping[str, Engine]
) -> None:
    """Make the network return known outputs, and look for their scores in the handler's reply."""
    if record.networks[entry.name].activation in (None, "softmax"):
        return
    activation = read_activation(stage / NETWORKS_DIR / entry.name)
    recorder, example = Recorder(stage, record, opened), (stage / EXAMPLE_FILE).read_bytes()
    handler = f"handler {entry.model.spec.handler!r}"
    file = ACTIVATION_FILE.format(entry.name)
    fix = (
        f'Have it apply what self.file("{file}") names, here {activation}, or use the '
        "built-in handler `classifier`"
    )
    engine = recorder.engines[entry.name]
    error = recorder.reply(example).error
    if not engine.calls or not is_one_row_each(real := engine.calls[0][1]):
        return
    if error:
        if error.__cause__ and real[0].size == 1:
            raise entry.error(
                "activation", f"{handler} fails on one output ({error.__cause__!r}). {fix}."
            )
        return  # the trial run reports it

    known = engine.first_output = _known_outputs(real)
    reply = recorder.reply(example)
    numbers = np.array([] if reply.error else list(_numbers(json.loads(reply.body))))
    best = known.max()
    right = 1 / (1 + np.exp(-best)) if activation == "sigmoid" else best
    if np.any(abs(numbers - right) < _ROUNDING):
        return
    softmax = np.exp(best) / np.exp(known[0]).sum()
    if known[0].size > 1 and np.any(abs(numbers - softmax) < _ROUNDING / 10):
        raise entry.error(
            "activation",
            f"{handler} applies a softmax, which gives this network wrong scores. {fix}.",
        )
    entry.say(f"warning: the reply does not show whether {handler} applies activation {activation}")


def _known_outputs(real: NDArray) -> NDArray:
    """Outputs that don't add up to 1, and whose best is far from its sigmoid and its softmax."""
    known = np.full((len(real), real[0].size), 0.11, np.float32)
    known[:, 0] = 0.93
    return known.reshape(real.shape)


def _numbers(value: object) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _numbers(each)
