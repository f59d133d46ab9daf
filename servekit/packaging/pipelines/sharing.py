"""Finding the layers that a pipeline's networks share, and keeping only sharing that is right."""

import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from servekit.common.archive import Archive
from servekit.common.loaded_archive import own_record
from servekit.common.samples import calibration_crops
from servekit.packaging.export.gates import Trials
from servekit.packaging.export.layers import LAYERS_FILE, Layers
from servekit.packaging.export.precisions import own_gate
from servekit.packaging.export.recorder import Recorder
from servekit.packaging.pipelines.segments import common_parts, write_segments
from servekit.packaging.spec.model_file import ModelFile, NetworkEntry, Say
from servekit.runtime.engines import Engine, Placement, adapted, open_engine
from servekit.runtime.engines.checking import Probe, distance
from servekit.runtime.engines.shared_layers import Segments, remembering_layers
from servekit.runtime.media import fitting, images
from servekit.runtime.messages import first_line, listed
from servekit.runtime.record import NETWORKS_DIR, Record, SharedLayers, member_network
from servekit.runtime.types import NDArray
from servekit.tasks.registry import task_named

_SAME = 2e-5  # a `distance` that only the order of additions explains
_ALIKE_IN_INT8 = 0.1  # for a network that has no gate, a fifth of what its start-up check allows
_TIMINGS = 5


def share_layers(
    stage: Path, record: Record, members: Mapping[str, tuple[ModelFile, Archive]], say: Say
) -> None:
    """Write the segments in `stage`, and fill in `record.shared_layers`."""
    folder = stage / NETWORKS_DIR
    layers = {
        n: Layers.read(folder / n) for n in record.networks if (folder / n / LAYERS_FILE).exists()
    }
    alike: defaultdict[object, dict[str, Layers]] = defaultdict(dict)
    for name, own in layers.items():
        network = record.networks[name]
        alike[network.tuned, network.preprocess and network.preprocess.fitting][name] = own
    entries = {
        member_network(model, name): (NetworkEntry(file, name, say), archive)
        for model, (file, archive) in members.items()
        for name in own_record(archive).networks
    }
    together: list[Sequence[str]] = []
    for number, candidates in enumerate(alike.values(), 1):
        group = _Group(folder, record, f"shared-{number}", entries, say)
        together += group.share(candidates)
    for line in _near_misses(record, layers, together):
        say(line)


class _Group:
    """Networks with one precision and one way of fitting an image."""

    def __init__(
        self,
        networks: Path,
        record: Record,
        name: str,
        entries: Mapping[str, tuple[NetworkEntry, Archive]],
        say: Say,
    ) -> None:
        self._networks, self._record, self._folder = networks, record, networks / name
        self._entries, self._say = entries, say

    def share(self, layers: dict[str, Layers]) -> list[Sequence[str]]:
        """Returns the sets of networks that were tried together."""
        tried: list[Sequence[str]] = list(common_parts(layers)[1])
        while counts := common_parts(layers)[1]:
            layers = {name: own for name, own in layers.items() if any(name in e for e in counts)}
            variant = self._record.networks[next(iter(layers))].tuned
            try:
                shared = write_segments(self._networks, layers, variant, self._folder)
                whole, cut = self._engines(shared)
                failing = [
                    name for name in layers if not self._is_right(name, whole[name], cut[name])
                ]
            except (RuntimeError, LookupError, ValueError) as error:  # as OpenVINO refuses a cut
                self._say(f"{listed(list(layers))} can't share layers: {first_line(error)}")
                failing = list(layers)
            if not failing:
                self._record.shared_layers[self._folder.name] = shared
                for part, count in sorted(counts.items(), key=lambda pair: -len(pair[0])):
                    total = len(layers[part[0]].signs)
                    self._say(f"shared: {count} of {total} layers run once for {listed(part, 12)}")
                self._report_time(whole, cut)
                break
            shutil.rmtree(self._folder, ignore_errors=True)
            layers = {name: own for name, own in layers.items() if name not in failing}
        return tried

    def _engines(self, shared: SharedLayers) -> tuple[dict[str, Engine], dict[str, Engine]]:
        segments = Segments(self._folder, shared, Placement(threads=1))
        records = {name: self._record.networks[name] for name in shared.ends}
        whole = {n: open_engine(self._networks / n, e, e.tuned, 1) for n, e in records.items()}
        return whole, {name: adapted(segments.engine_of(name), e) for name, e in records.items()}

    def _is_right(self, name: str, whole: Engine, cut: Engine) -> bool:
        network, batch = self._record.networks[name], self._photos(name)
        with remembering_layers():
            cut.run(batch[1:2])  # so that the batch mixes a remembered image with new ones
            pairs = zip(cut.run(batch), whole.run(batch), strict=True)
        error, (entry, archive) = max(distance(*each) for each in pairs), self._entries[name]
        if error <= _SAME or network.tuned.precision == "fp32":
            is_right = error <= _SAME
        elif network.tuned.precision == "int8" and not entry.spec.calibration:
            is_right = error <= _ALIKE_IN_INT8
        else:
            self._say(f"{name}, on the shared layers:")
            with tempfile.TemporaryDirectory() as own:
                archive.extract(stage := Path(own))
                member, folder = own_record(archive), stage / NETWORKS_DIR / entry.name
                recorder, task = Recorder(stage, member, {}), task_named(member.task)
                trials = Trials(entry, network, folder, recorder, task)
                is_right = trials.passes(own_gate(trials, cut))
        if not is_right:
            self._say(f"{name} answers differently on the shared layers, so it runs whole")
        return is_right

    def _photos(self, name: str) -> NDArray:
        """Three photos as this network takes them."""
        (probe,), recipe = (
            Probe.read(self._networks / name).inputs,
            self._record.networks[name].preprocess,
        )
        assert recipe
        _, height, width, _ = probe.shape
        recipe = recipe.model_copy(update={"height": height, "width": width})
        files = list(calibration_crops(1))[::3]
        photos = (images.decode(images.open_image(each, 10), 10).image for each in files)
        return np.stack([fitting.fit(each, recipe) for each in photos])

    def _report_time(self, whole: Mapping[str, Engine], cut: Mapping[str, Engine]) -> None:
        image = self._photos(next(iter(whole)))[:1]

        def run(engines: Mapping[str, Engine]) -> float:
            began = time.perf_counter()
            with remembering_layers():
                for each in engines.values():
                    each.run(image)
            return 1000 * (time.perf_counter() - began)

        rounds = [[run(whole), run(cut)] for _ in range(_TIMINGS)]
        apart, shared = map(statistics.median, zip(*rounds, strict=True))
        self._say(f"on one core, these take {shared:.1f} ms an image in place of {apart:.1f}")


def _near_misses(
    record: Record, layers: Mapping[str, Layers], together: Sequence[Sequence[str]]
) -> Iterator[str]:
    """Says why networks whose weights are much alike share less than they could."""
    explained = set[str]()
    for one, two in combinations(layers, 2):
        first, second = (record.networks[each] for each in (one, two))
        theirs = set(layers[two].digests.values())
        pairs = zip(layers[one].signs.items(), layers[two].signs.values(), strict=False)
        alike = [name for (name, signs), other in pairs if signs == other]
        same = [name for name in alike if layers[one].digests.get(name) in theirs]
        is_shared = any(one in each and two in each for each in together)
        if two in explained or 2 * len(alike) < len(layers[one].signs) or not alike:
            continue
        if first.preprocess != second.preprocess and first.preprocess and second.preprocess:
            keys = [k for k, value in first.preprocess if value != getattr(second.preprocess, k)]
            reason = f"their preprocessing differs in {listed(keys)}. Give both the same"
        elif first.tuned != second.tuned:
            reason = f"one runs as {first.tuned} and one as {second.tuned}. Give both one precision"
        elif len(same) < len(alike) and not (is_shared and len(alike) - len(same) < 2):
            reason = (
                f"the scales differ from layer {len(same) + 1} on. Batch-norm statistics move in "
                "training even where the weights are frozen: train with those layers in eval()"
            )
        else:
            continue
        explained.add(two)
        yield f"{one} and {two} could share {len(alike)} layers, but {reason}."
