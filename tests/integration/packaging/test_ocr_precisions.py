"""OCR's lower precisions, their gate, and the engine that stands in for them on a GPU."""

import json
import os
import subprocess
import sys

import numpy as np
import openvino
import pytest
from PIL import Image, ImageDraw, ImageFont

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.runtime.engines import open_engine
from servekit.runtime.engines.fixed_shapes import FixedShapes
from servekit.runtime.engines.onnx_engine import OnnxEngine
from servekit.runtime.record import ONNX_FILE
from servekit.tasks.ocr import export as precisions
from servekit.tasks.ocr.export import int8_graph
from tests.integration.packaging.test_ocr_weights import project, use_weights  # noqa: F401

SENTENCES = [
    "本公司于三月十五日收到货款",
    "東京都の天気は晴れでしょう",
    "Straße 44, Größe 1,100.00",
]


@pytest.fixture(scope="module")
def recogniser(checkout, tmp_path_factory):
    archive = Archive.read(checkout.archive("ocr"))
    archive.extract(folder := tmp_path_factory.mktemp("ocr"))
    return folder / "networks/recogniser", archive.record.networks["recogniser"]


def crop(text, width=640):
    image = Image.new("RGB", (width, 48), "white")
    font = ImageFont.truetype("NotoSansCJK-Regular.ttc", 36)
    ImageDraw.Draw(image).text((8, 22), text, "black", font, anchor="lm")
    return np.asarray(image)


def test_the_shipped_recogniser_is_int8_and_reads_scripts_that_did_not_calibrate_it(recogniser):
    folder, record = recogniser
    assert record.tuned.precision != "fp32"
    assert "numbers misread" in record.measured["accuracy"]
    characters = json.loads((folder / "recogniser.json").read_text())["characters"]
    _, classes = open_engine(folder, record, record.tuned, 1).run(np.stack([*map(crop, SENTENCES)]))
    for steps, sentence in zip(classes[..., 0], SENTENCES, strict=True):
        read = "".join(characters[each] for each in steps[np.diff(steps, prepend=0) != 0])
        assert read.replace(" ", "") == sentence.replace(" ", "")


def test_int8_passes_its_start_up_check_on_a_cpu_with_no_vnni(checkout):
    program = """
import sys
from pathlib import Path
from servekit.common.loaded_archive import LoadedArchive
with LoadedArchive(Path(sys.argv[1])) as model:
    print(*model.pipeline.handler.networks.values())
"""
    command = [sys.executable, "-c", program, checkout.archive("ocr")]
    # With only one of the two, OpenVINO mixes two kinds of kernel and crashes.
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    assert subprocess.check_output(command, env=variables, text=True).count("int8 on cpu") == 2


def test_int8_that_misreads_is_refused(project, monkeypatch):  # noqa: F811
    monkeypatch.setattr(int8_graph, "_HEADROOM", 0.05)  # which clips nearly every value
    monkeypatch.setattr(precisions, "_TEXT_PAGES", 1)
    monkeypatch.setattr(precisions, "_NUMBER_PAGES", 1)
    monkeypatch.setattr(precisions, "_MARKED_PAGES", 0)
    page = next(precisions._calibration_pages())
    monkeypatch.setattr(precisions, "_calibration_pages", lambda: [page])
    use_weights(project, precision="int8")
    with pytest.raises(UserError, match=r"int8 refused.*of 6 numbers misread against 0"):
        project.build("ocr")


def test_on_a_gpu_each_engine_sees_one_shape_and_the_answers_are_the_cpus(recogniser):
    folder, record = recogniser
    shapes = []

    class Noting(OnnxEngine):
        def run(self, batch):
            shapes.append((id(self), batch.shape))
            return super().run(batch)

    engine = FixedShapes(lambda: Noting(folder / ONNX_FILE, 1, gpu=None))
    reference = open_engine(folder, record, record.reference, 1)
    for count, width in ((1, 1024), (3, 512), (5, 1024)):
        batch = np.stack([crop(SENTENCES[n % 3], width) for n in range(count)])
        (scores, classes), expected = engine.run(batch), reference.run(batch)
        assert np.array_equal(classes, expected[1])
        assert scores == pytest.approx(expected[0], abs=0.02)
    assert sorted(shape for _, shape in set(shapes)) == [(4, 48, 1024, 3), (8, 48, 512, 3)]


def test_int8_keeps_a_channel_that_is_a_thousandth_of_the_others(tmp_path):
    """One scale for all channels would round it to zero."""
    rng, sizes = np.random.default_rng(0), np.r_[1e-3, np.ones(15)].reshape(1, 16, 1, 1)
    batches = [(rng.uniform(-1, 3, (1, 16, 9, 9)) * sizes).astype(np.float32) for _ in range(9)]
    for side in (1, 3):
        values = openvino.opset13.parameter([1, 16, 9, 9], np.float32)
        weights = (rng.normal(size=(16, 16, side, side)) / sizes).astype(np.float32)
        padding = [side // 2] * 2
        layer = openvino.opset13.convolution(values, weights, [1, 1], padding, padding, [1, 1])
        openvino.save_model(fp32 := openvino.Model([layer], [values]), tmp_path / "g.xml", False)
        graphs = fp32, int8_graph.to_int8(tmp_path / "g.xml", batches[1:])
        settings = {"INFERENCE_PRECISION_HINT": "f32"}
        exact, rounded = (openvino.compile_model(g, "CPU", settings)(batches[0])[0] for g in graphs)
        assert 0 < np.std(rounded - exact) < 0.05 * np.std(exact)
