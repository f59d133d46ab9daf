"""The gate that a lower precision must pass: the task's own metric, on images held out for it."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from servekit.common.digests import digest_path
from servekit.common.input_files import image_files
from servekit.packaging.export.class_gate import Outputs, judge_classes
from servekit.packaging.export.recorder import Call, Recorder
from servekit.packaging.export.scoring.activations import read_activation
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.runtime.engines import Engine
from servekit.runtime.errors import RequestError
from servekit.runtime.record import LABELS_FILE, NetworkRecord
from servekit.tasks.base import Finding, Task
from servekit.tasks.datasets.labelled_images import Example, read_dataset

MIN_IMAGES = 40
MAX_HELD_OUT_IMAGES = 2000

Gate = Callable[[Engine], Finding]


@dataclass
class Trials:
    """One network's runs on a folder of images, through its handler."""

    entry: NetworkEntry
    record: NetworkRecord
    folder: Path  # the network's
    recorder: Recorder
    task: Task

    def examples(self, images: Path) -> list[Example]:
        """The folder's different images, in a seeded random order."""
        if self.task.has_gate:  # which reads any labels itself
            examples = [Example(path, frozenset()) for path in image_files(images)]
        else:
            has_tags = self.record.activation == "sigmoid"
            examples = read_dataset(images, self._labels, self._warn, has_tags)
        # A copy of a calibration image must not count as held out.
        distinct = list({digest_path(example.path): example for example in examples}.values())
        if len(distinct) < MIN_IMAGES:
            raise self.entry.error(
                "calibration",
                f"found {len(distinct)} different images. Give at least {MIN_IMAGES}, and some "
                "hundreds for a tight interval.",
            )
        random.Random(0).shuffle(distinct)
        return distinct

    def call(self, data: bytes) -> Call | None:
        call = self.recorder.first_call(self.entry.name, data)
        if call is None or isinstance(call, RequestError):
            return None
        (inputs, output), fewest = call, 1 if self.record.activation == "sigmoid" else 2
        has_scores = output.ndim == 2 and output.shape[1] >= fewest
        if len(inputs) > 1 or not (has_scores or self.task.has_gate):
            raise self.entry.error(
                "precision",
                f"{self.entry.spec.precision} needs a network with one input, and a gate: it "
                "must be a detector, an embedder, or give a row of class scores for each image. "
                "Use fp32.",
            )
        return call

    def calls(self, examples: list[Example]) -> Iterator[tuple[Example, Call]]:
        for example in examples:
            if call := self.call(example.path.read_bytes()):
                yield example, call
            else:
                self.entry.say(f"skipped {example.path}, which the handler did not take")

    def gate(self, images: Path, held_out: list[Example]) -> Gate:
        held_out = held_out[:MAX_HELD_OUT_IMAGES]
        self.entry.say(
            f"comparing {self.entry.spec.precision} with fp32 on {len(held_out)} held-out images"
        )
        return (
            self._task_gate(images, held_out) if self.task.has_gate else self._class_gate(held_out)
        )

    def passes(self, finding: Finding) -> bool:
        """Report a finding, and record it if it passed."""
        self.entry.say(finding.text if finding.passed else f"below {finding.rule}, {finding.text}")
        if finding.passed:
            self.record.measured["accuracy"] = finding.text
        return finding.passed

    def refusal(self, finding: Finding) -> Exception:
        advice = "give more images" if self.entry.spec.calibration else "add `calibration: FOLDER`"
        return self.entry.error(
            "precision",
            f"{self.entry.spec.precision} refused, as it is below {finding.rule}. {finding.text}. "
            f"Use fp32, or {advice}.",
        )

    @cached_property
    def _labels(self) -> list[str]:
        file = self.folder / LABELS_FILE
        return file.read_text("utf-8").splitlines() if file.exists() else []

    def _warn(self, text: str) -> None:
        self.entry.say(f"warning: {text}")

    def _class_gate(self, held_out: list[Example]) -> Gate:
        calls = list(self.calls(held_out))
        self._check_count(len(calls))
        middle = None
        if self.record.activation == "sigmoid":  # a multi-label network
            middle = 0 if read_activation(self.folder) == "sigmoid" else 0.5

        def gate(engine: Engine) -> Finding:
            rows = [Outputs(e.classes, fp32[0], engine.run(*x)[0][0]) for e, (x, fp32) in calls]
            return judge_classes(rows, middle, self.entry.spec.precision)

        return gate

    def _task_gate(self, images: Path, held_out: list[Example]) -> Gate:
        """The task compares the handler's replies."""
        options, name = self.task.options_to_score(self.recorder.handler), self.entry.spec.precision

        def results(paths: Iterable[Path]) -> dict[Path, Any]:
            replies = ((path, self.recorder.reply(path.read_bytes(), options)) for path in paths)
            return {path: json.loads(reply.body) for path, reply in replies if not reply.error}

        reference = results(each.path for each in held_out)
        self._check_count(len(reference))

        def gate(engine: Engine) -> Finding:
            with self.recorder.using({self.entry.name: engine}):
                faster = results(reference)
            if failed := len(reference) - len(faster):
                return Finding(False, "an answer for every image", f"{name} failed on {failed}")
            return self.task.judge(images, self._labels, reference, faster, name)

        return gate

    def _check_count(self, count: int) -> None:
        if count < MIN_IMAGES // 2:
            raise self.entry.error("calibration", "too few of the images could be read.")
