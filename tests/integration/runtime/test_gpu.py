"""The GPU engines. What can run on the CPU does so too. These need no fixture, server or Java."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from loadtests.benchmarks.engines import TORCH, pixels, stage
from servekit.runtime import ImageHandler
from servekit.runtime.clock import Clock
from servekit.runtime.engines import Placement, device_jpegs
from servekit.runtime.engines.checking import TOLERANCE, Probe, distance
from servekit.runtime.engines.cuda_engine import CudaEngine
from servekit.runtime.engines.gpu import why_not_on_gpu
from servekit.runtime.engines.halving import Halving
from servekit.runtime.engines.network import Network
from servekit.runtime.engines.torch_engine import TorchEngine
from servekit.runtime.errors import CorruptImage
from servekit.runtime.handlers.base import Job
from servekit.runtime.loader import load_networks
from servekit.runtime.record import ONNX_FILE, GpuOptions, Variant

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_gpu)]
SIDE = 32


class Small(torch.nn.Module):
    def __init__(self, gain=1.0, needs_planes=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(8 * 30 * 30, 10)
        self.first.weight.data *= gain
        self.needs_planes = needs_planes

    def forward(self, images):
        features = self.first(images).relu()
        return self.last(features.view(-1, 7200) if self.needs_planes else features.flatten(1))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return folder, stage(folder, Small(), pixels(2, SIDE))


def encoded(image, file_format="PNG", **settings):
    image.save(file := io.BytesIO(), file_format, **settings)
    return file.getvalue()


def photo():
    """Smooth colours, which differ from left to right."""
    return Image.fromarray(pixels(1, 4)[0]).resize((90, 60), Image.Resampling.BICUBIC)


def engines(folder, record, device):
    arguments = folder / "networks/model" / TORCH.file, record.networks["model"], 1
    return CudaEngine(*arguments, device), TorchEngine(*arguments)


def assert_agree(engine, reference, precision):
    batches = [pixels(rows, SIDE) for rows in (1, 3, 8, 40, 2)]
    outputs = [engine.run(batch)[0] for batch in batches]  # all first: none may overwrite another
    for batch, output in zip(batches, outputs, strict=True):
        assert output.dtype == np.float32
        assert distance(output, reference.run(batch)[0]) <= TOLERANCE[precision]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("graphs", [False, True])
def test_each_speed_up_answers_as_the_reference_does(small, device, half, graphs):
    engine, reference = engines(*small, device)
    kept = engine.speed_up(GpuOptions(half=half, graphs=graphs), [pixels(1, SIDE)])
    expected = {"channels-last": True, "half": half, "graphs": graphs and device != "cpu"}
    assert kept == [name for name, is_on in expected.items() if is_on]
    assert_agree(engine, reference, "half" if half else "fp32")


@pytest.mark.parametrize("device", DEVICES)
def test_a_speed_up_that_fails_or_changes_the_answers_is_left_off(tmp_path, device, caplog):
    caplog.set_level("WARNING")
    record = stage(tmp_path, Small(gain=1e6, needs_planes=True), pixels(2, SIDE))
    engine, reference = engines(tmp_path, record, device)
    assert engine.speed_up(GpuOptions(half=True), [pixels(1, SIDE)]) == []
    assert "channels-last is off" in caplog.text
    assert "half is off for this network: its answers differ" in caplog.text
    assert_agree(engine, reference, "fp32")


@pytest.mark.parametrize("device", DEVICES)
def test_half_stays_on_for_a_network_that_calls_float(tmp_path, device):
    class Casting(Small):
        def forward(self, images):
            return super().forward(images).float().softmax(1)

    engine, reference = engines(tmp_path, stage(tmp_path, Casting(), pixels(2, SIDE)), device)
    assert "half" in engine.speed_up(GpuOptions(half=True), [pixels(1, SIDE)])
    assert_agree(engine, reference, "half")


class Scores(ImageHandler):
    def preprocess(self, image):
        return self.networks["model"].fit(image)

    def postprocess(self, output, options):
        return output.tolist()


class Mirrored(Scores):
    def preprocess(self, image):
        return super().preprocess(image if image.width < 100 else ImageOps.mirror(image))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("handler", "on_device"), [(Scores, 2), (Mirrored, 0)])
def test_jpegs_are_decoded_on_the_device_and_the_rest_on_the_cpu(small, device, handler, on_device):
    folder, record = small
    engine, reference = engines(folder, record, device)
    cat = photo()
    example = [np.asarray(cat.resize((SIDE, SIDE)))[None]]
    assert "JPEG decoding" in engine.speed_up(GpuOptions(decode=True), example)
    (sideways := Image.Exif())[ExifTags.Base.Orientation] = 6
    whole = encoded(cat, "JPEG")
    files = [whole, encoded(cat.rotate(90, expand=True), "JPEG", progressive=True), encoded(cat)]
    files += [encoded(cat, "JPEG", exif=sideways), encoded(cat.convert("CMYK"), "JPEG")]
    files += [whole[:-300], whole.replace(b"\xff\xdb", b"\xff\xe5")]  # cut, and with no tables
    decoded = []

    class Counting:
        def run(self, *inputs):
            outputs = engine.run(*inputs)
            decoded.extend(*inputs[1:] or [[]])
            return outputs

    def answers(engine, takes_jpegs):
        described = record.networks["model"]
        network = Network("model", lambda: engine, described, "", takes_jpegs=takes_jpegs)
        jobs = [Job(data, None, number) for number, data in enumerate(files)]
        return handler(folder, record, {"model": network})._answer(jobs, Clock())

    ours, expected = answers(Counting(), True), answers(reference, False)
    assert len(decoded) == on_device
    assert all(
        distance(*map(np.array, pair)) < 0.05 for pair in zip(ours[:5], expected, strict=False)
    )
    assert [type(each) for each in ours[5:]] == [CorruptImage] * 2


@pytest.mark.parametrize("device", DEVICES)
def test_a_decoder_that_gives_other_pixels_is_left_off(small, device, monkeypatch, caplog):
    caplog.set_level("WARNING")
    real = device_jpegs.decode_jpeg
    monkeypatch.setattr(
        device_jpegs, "decode_jpeg", lambda *a, **k: [e.flip(0) for e in real(*a, **k)]
    )
    example = [np.asarray(photo().resize((SIDE, SIDE)))[None]]
    kept = engines(*small, device)[0].speed_up(GpuOptions(decode=True), example)
    assert "JPEG decoding" not in kept
    assert "its pixels differ" in caplog.text


@pytest.mark.parametrize("has_boxes", [True, False])
def test_a_detectors_sorted_boxes_may_come_in_another_order(has_boxes):
    rng = np.random.default_rng(0)
    boxes = np.c_[rng.uniform(0, 640, (320, 4)), np.geomspace(0.9, 1e-3, 320), np.zeros(320)]

    def passes(found):
        output = found[np.argsort(-found[:, 4])][None, :300]
        return distance(output, boxes[None, :300], has_boxes) <= TOLERANCE["half"]

    rounded = boxes * rng.normal(1, [1e-3] * 4 + [0.02, 0], boxes.shape)
    assert passes(boxes)
    assert passes(rounded) == has_boxes
    assert not passes(boxes + np.array([30, 0, 30, 0, 0, 0]))
    assert not passes(np.repeat(boxes[:1], 320, axis=0))


def test_device_cuda_with_no_gpu_is_an_error(small):
    folder, record = small
    assert str(load_networks(folder, record, Placement(threads=1))["model"]).endswith("on cpu")
    with pytest.raises(RuntimeError, match=r"device: cuda.*has no GPU"):
        load_networks(folder, record.model_copy(update={"device": "cuda"}), Placement(threads=1))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can't use a GPU")
def test_a_gpu_that_torch_cannot_use_is_a_warning_with_device_auto(small, caplog):
    caplog.set_level("WARNING")
    folder, record = small
    placement = Placement(threads=1, gpu=0)
    networks = load_networks(folder, record.model_copy(update={"device": "auto"}), placement)
    assert str(networks["model"]).endswith("on cpu")
    assert "Update the driver" in caplog.text
    with pytest.raises(RuntimeError, match=r"device: cuda.*Update the driver"):
        load_networks(folder, record.model_copy(update={"device": "cuda"}), placement)


def test_out_of_memory_halves_the_batch_and_remembers():
    class Cramped:
        def run(self, batch):
            tried.append(len(batch))
            if len(batch) > 3 or batch.max() > 100:
                raise MemoryError
            return [2 * batch]

    tried, engine = [], Halving(Cramped())
    for _ in range(2):
        tried.clear()
        assert engine.run(np.arange(11))[0].tolist() == list(range(0, 22, 2))
    assert tried == [2, 3, 3, 3]
    with pytest.raises(MemoryError):
        engine.run(np.array([1, 101]))


@pytest.mark.parametrize("axis", [0, 1])
def test_only_independent_rows_may_be_split(axis):
    class Centring:
        def run(self, batch):
            return [batch - batch.mean(axis, keepdims=True)]

    probe = Probe([np.arange(6.0)[None]], np.zeros(0))
    assert probe.has_independent_rows(Centring()) == (axis == 1)


@needs_gpu
def test_a_real_lack_of_gpu_memory_is_survived(small, caplog):
    caplog.set_level("WARNING")
    network = load_networks(*small, Placement(threads=1, gpu=0))["model"]
    batch = pixels(20_000, SIDE)
    expected = network(batch[:8])
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 300 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert distance(network(batch)[:8], expected) <= TOLERANCE["fp32"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "halving" in caplog.text


@needs_gpu
def test_by_default_each_gpu_has_a_shared_engine_and_the_worker_no_context(small):
    program = """
import sys, torch
from pathlib import Path
from servekit.runtime import loader
from servekit.runtime.engines.checking import Probe
folder = Path(sys.argv[1])
record = loader.read_record(folder).model_copy(update={"shared_engine": "auto"})
for gpu in range(torch.cuda.device_count()):
    network = loader.networks_for_worker(folder, record, 2, gpu, 120)["model"]
    assert str(network) == f"torch fp32 on cuda:{gpu}, channels-last, shared", network
    assert Probe.read(folder / "networks/model").is_answered_by(network._engine, "fp32")
assert not torch.cuda.is_initialized()
"""
    assert subprocess.run([sys.executable, "-c", program, small[0]]).returncode == 0


@needs_gpu
def test_onnx_weights_run_on_the_gpu(tmp_path):
    onnx = pytest.importorskip("onnx")
    record = stage(tmp_path, torch.nn.ReLU(), example := pixels(2, 8) / np.float32(64) - 2, False)
    network, folder = record.networks["model"], tmp_path / "networks/model"
    network.reference, network.has_onnx = Variant(engine="openvino", precision="fp32"), True
    if reason := why_not_on_gpu(network, 0):
        pytest.skip(reason)
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    graph = "relu (float[N,8,8,3] x) => (float[N,8,8,3] y) { y = Relu(x) }"
    onnx.save(onnx.parser.parse_model(header + graph), folder / ONNX_FILE)
    loaded = load_networks(tmp_path, record, Placement(threads=1, gpu=0))["model"]
    assert str(loaded) == "onnxruntime fp32 on cuda:0"
    assert np.array_equal(loaded(example), Probe.read(folder).output)
