"""Triton's protocol, gRPC and the metrics, on a real TorchServe with real clients."""

import base64
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.http as triton
import yaml
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from servekit.common.samples import sample
from servekit.runtime.datatypes import datatype_of
from servekit.runtime.protocols.v2.reading import LENGTH_HEADER
from tests.support import Folder, code_blocks, free_port, plain, wait_for

RAW = {LENGTH_HEADER: "0"}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A server of a classifier on a shared engine, and of the docs' two examples."""
    folder = Folder.create(tmp_path_factory.mktemp("protocol"))
    folder.grpc_port = free_port()
    with folder.project.config.open("a") as config:
        print(f"grpc_inference_port={folder.grpc_port}", file=config)
    batching = {"workers": 1, "batchSize": 4, "maxBatchDelay": 300}
    folder.define_colours(network={"engine": "torch"}, sharedEngine=True, **batching)
    with chdir(folder.root):
        exec(code_blocks("docs/tensor-models.md", "python")[0], {"__name__": "__main__"})
    folder.write("models/similarity.yaml", code_blocks("docs/tensor-models.md", "yaml")[0])
    folder.write("handlers/meter.py", code_blocks("docs/metrics.md", "python")[0])
    folder.define("meter", handler="meter", workers=1)
    for name in ("colours", "similarity", "meter"):
        folder.build(name)
    with folder.serving():
        yield folder


def infer(server, model, binary=True, outputs=None, options=None, **arrays):
    inputs = []
    for name, values in arrays.items():
        array = np.array(values, object) if isinstance(values[0], bytes) else np.asarray(values)
        inputs.append(triton.InferInput(name, array.shape, datatype_of(array)))
        inputs[-1].set_data_from_numpy(array, binary)
    asked = outputs and [triton.InferRequestedOutput(*each) for each in outputs.items()]
    address = server.state.inference_url.removeprefix("http://")
    with triton.InferenceServerClient(address, network_timeout=120) as client:
        return client.infer(model, inputs, outputs=asked, **options or {})


def post(server, path, **arguments):
    return httpx.post(server.state.inference_url + path, trust_env=False, timeout=60, **arguments)


def test_binary_and_json_tensors_with_options_outputs_and_the_id(own):
    images = [plain("red"), plain("blue")]
    whole = infer(own.server, "colours", image=images, options={"request_id": "Zoë 1"})
    assert whole.get_response()["id"] == "Zoë 1"
    assert whole.as_numpy("labels")[:, 0].tolist() == [b"red", b"blue"]
    assert (whole.as_numpy("scores").shape, whole.as_numpy("scores").dtype) == ((2, 3), np.float32)
    usual = post(own.server, "/predictions/colours", content=images[1]).json()
    assert json.loads(whole.as_numpy("result")[1]) == usual

    some = infer(
        own.server,
        "colours",
        binary=False,
        outputs={"scores": True, "labels": False},
        options={"request_compression_algorithm": "gzip"},
        image=[base64.b64encode(images[1])],
        top_k=[1],
    )
    assert [each["name"] for each in some.get_response()["outputs"]] == ["scores", "labels"]
    assert some.get_output("labels")["data"] == ["blue"]
    assert some.as_numpy("scores")[0, 0] == pytest.approx(usual["predictions"][0]["score"])


@pytest.mark.parametrize(
    ("arrays", "status", "message"),
    [
        ({"image": [plain("red"), b"text"]}, "415", "Image 2 of 2: Got 4 bytes"),
        ({"image": [1.0]}, "400", "Input image is FP64"),
        ({"image": [plain("red")], "top_k": [1.5]}, "400", "Send top_k INT32 [1]"),
        ({"image": [plain("red")], "top_k": [0]}, "400", "Option top_k can't be 0"),
    ],
    ids=["file", "type", "option's type", "option's value"],
)
def test_tritonclient_reads_our_errors(own, arrays, status, message):
    with pytest.raises(InferenceServerException) as caught:
        infer(own.server, "colours", **arrays)
    assert caught.value.status() == status
    assert message in caught.value.message()
    assert "decoding the response" not in caught.value.message()


def test_raw_json_plain_and_broken_requests_share_a_batch(own):
    data = [base64.b64encode(plain("green")).decode()]
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": data}
    v2 = "/v2/models/colours/infer"
    requests = [
        (v2, {"content": plain("red"), "headers": RAW}),
        (v2, {"json": {"inputs": [tensor]}}),
        ("/predictions/colours", {"content": plain("blue")}),
        (v2, {"content": b"{}", "headers": {LENGTH_HEADER.lower(): "99"}}),
    ]

    def one_batch():
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda each: post(own.server, each[0], **each[1]), requests))
        return all("desc=4" in each.headers["server-timing"] for each in replies) and replies

    raw, as_json, usual, broken = wait_for(one_batch)
    length = int(raw.headers[LENGTH_HEADER])
    result = triton.InferResult.from_response_body(raw.content, header_length=length)
    assert result.as_numpy("labels")[0, 0] == b"red"
    assert as_json.json()["outputs"][1]["data"][0] == "green"
    assert usual.json()["predictions"][0]["label"] == "blue"
    assert broken.status_code == 400
    assert "the body has 2 bytes" in broken.json()["error"]


def test_the_tensor_page_and_a_raw_request_of_numbers(own):
    port = own.server.state.inference_url.rpartition(":")[2]
    commands = code_blocks("docs/tensor-models.md", "sh")[0].replace("]}'", "]}'; echo")
    printed = own.shell(commands.replace("8080", port)).stdout
    shown = code_blocks("docs/tensor-models.md", "json")[0]
    replies = [json.loads(line)["outputs"] for line in printed.splitlines()]
    assert replies == list(map(json.loads, shown.splitlines()))

    body = np.arange(6, dtype="f4").tobytes()
    raw = post(own.server, "/v2/models/similarity/infer", content=body, headers=RAW)
    assert np.frombuffer(raw.content[int(raw.headers[LENGTH_HEADER]) :], "f4").tolist() == [3, 12]
    photo = post(own.server, "/predictions/similarity", content=plain("red"))
    assert (photo.status_code, "takes tensors" in photo.json()["error"]) == (400, True)


def test_the_protocol_pages_requests(real):
    port = real.server.state.inference_url.rpartition(":")[2]
    program = code_blocks("docs/protocol.md", "python")[0].replace("8080", port)
    assert real.shell([sys.executable, "-c", program]).stdout == "[[b'espresso']]\n"
    real.shell(code_blocks("docs/protocol.md", "sh")[0].replace("8080", port))
    assert b"espresso" in (real.root / "reply.bin").read_bytes()


def test_ocr_gives_text_and_takes_regions_as_numbers(checkout, real):
    whole = infer(real.server, "ocr", image=[sample("receipt.png")])
    assert whole.as_numpy("text")[0].startswith(b"SAMPLE BAKERY\n")
    box = json.loads(whole.as_numpy("result")[0])["pages"][0]["lines"][0]["box"]
    part = infer(real.server, "ocr", image=[sample("receipt.png")], regions=[box], pages=[b"1"])
    assert part.as_numpy("text").tolist() == [b"SAMPLE BAKERY"]


def field(number, value):
    """One protobuf field of bytes."""
    length, varint = len(value), b""
    while length > 127:
        varint, length = varint + bytes([length & 127 | 128]), length >> 7
    return bytes([number << 3 | 2]) + varint + bytes([length]) + value


def test_grpc_predictions_carry_results_and_their_proper_status(own):
    def predict(model, **inputs):
        entries = (field(3, field(1, key.encode()) + field(2, v)) for key, v in inputs.items())
        reply = call(field(1, model.encode()) + b"".join(entries), timeout=60)
        start = next(n for n in range(1, 5) if reply[n] < 128) + 1
        return json.loads(reply[start:])

    direct = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{own.grpc_port}", direct) as channel:
        call = channel.unary_unary(
            "/org.pytorch.serve.grpc.inference.InferenceAPIsService/Predictions"
        )
        (best,) = predict("colours", data=plain("blue"), top_k=b"1")["predictions"]
        assert best["label"] == "blue"
        with pytest.raises(grpc.RpcError, match="UnsupportedImage") as refused:
            predict("colours", data=b"text")
        assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        tensor = {"name": "query", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
        body = json.dumps({"inputs": [tensor]}).encode()
        assert predict("similarity", data=body)["outputs"][0]["data"] == [6]

        stream = channel.unary_stream(
            "/org.pytorch.serve.grpc.inference.InferenceAPIsService/StreamPredictions"
        )
        request = field(1, b"colours") + field(3, field(1, b"data") + field(2, plain("blue")))
        (reply,) = stream(request, timeout=20)
        assert b'"label":"blue"' in reply
        assert own.server.client.status().defaults["colours"].restarts == 0


def totals(server, model):
    return {
        (each.name, each.labels.get("kind")): each.value
        for family in text_string_to_metric_families(server.client.metrics())
        for each in family.samples
        if each.labels.get("model_name") == model and "le" not in each.labels
    }


def test_the_metrics_count_exactly_and_status_shows_them(own):
    def settled():
        own.run("status")  # while which the JVM reads the last batch's lines
        return totals(own.server, "colours")

    before = settled()
    files = [("data", plain("red")), ("data", plain("blue")), ("data", b"text")]
    assert post(own.server, "/predictions/colours", files=files).is_success
    grown = {key: value - before.get(key, 0) for key, value in settled().items()}
    expected = {"requests_total": 1, "batches_total": 1, "images_total": 2}
    expected |= {f"{stage}_seconds_count": 1 for stage in ("decode", "model", "postprocess")}
    expected |= {"engine_calls_total": 1, "engine_batches_total": 1}
    assert {name: grown[f"servekit_{name}", None] for name in expected} == expected
    assert grown["servekit_errors_total", "UnsupportedImage"] == 1
    busy = grown["servekit_engine_busy_seconds_total", None]
    assert 0 < busy < grown["servekit_model_seconds_sum", None]

    status = "".join(own.run("status", name).stdout for name in own.server.state.models)
    for text in (
        "inputs      image BYTES [-1], top_k INT32 [1] (optional)",
        "outputs     result BYTES [-1], labels BYTES [-1, -1], scores FP32 [-1, -1]",
        "inputs      query FP32 [-1, 3], weights FP32 [-1, 3] (optional)",
        " a batch\n  ms a batch  decode ",
        " UnsupportedImage",
        "  engine      calls ",
    ):
        assert text in status


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs: apt-get install prometheus")
def test_prometheus_scrapes_ours_and_a_handlers_own(own, tmp_path):
    for colour in ("black", "black", "white"):
        assert post(own.server, "/predictions/meter", content=plain(colour, (77, 9))).is_success
    target = own.server.state.metrics_url.removeprefix("http://")
    job = {"job_name": "a", "scrape_interval": "500ms", "static_configs": [{"targets": [target]}]}
    (tmp_path / "prometheus.yml").write_text(yaml.dump({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={address}"

    def value(query):
        with suppress(httpx.TransportError, ValueError, LookupError):
            url = f"http://{address}/api/v1/query"
            reply = httpx.get(url, params={"query": query}, trust_env=False).json()
            return float(reply["data"]["result"][0]["value"][1])

    with subprocess.Popen(["prometheus", *flags.split()], cwd=tmp_path) as prometheus:
        try:
            wait_for(
                lambda: value('servekit_images_total{model_name="meter"}') == 4
            )  # and readiness
            assert value('dark_images_total{camera="gate"}') == 2
            assert value("last_width_pixels") == 77
            assert value('brightness_ratio_bucket{le="0.005"}') == 2
            assert value("brightness_ratio_count") == 4
            for query in code_blocks("docs/metrics.md", "text")[0].splitlines():
                wait_for(lambda query=query: value(query) is not None)
        finally:
            prometheus.terminate()
    lines = own.server.client.metrics().splitlines(keepends=True)
    ours = "".join(line for line in lines if re.match(r"(# \w+ )?servekit_", line))
    assert "histogram" in ours
    subprocess.run(["promtool", "check", "metrics"], input=ours, text=True, check=True)
