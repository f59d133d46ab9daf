"""The descriptive routes, for the states and versions that a test server does not have."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from openapi_spec_validator import validate

from servekit.api.routes import answer
from servekit.api.served import ServedModel
from servekit.front.reports import Availability
from servekit.runtime.record import Signature, TensorSpec, parse_record
from tests.released import read_bundle

RECORD = parse_record(read_bundle("a6172f1/archive.txt")["servekit.json"].encode())
UNLOADED = ServedModel("m", "1", True, Availability.ASLEEP, 8, RECORD, None)


def get(path, *models, method="GET"):
    document = answer(method, path, models)
    assert document.headers["Content-Type"] == "application/json"
    return json.loads(document.body)


def test_a_route_without_a_version_describes_the_default_one():
    old = replace(UNLOADED, version="1+a/b", is_default=False, batch_size=2)
    assert get("/v2/models/m", old, UNLOADED)["versions"] == ["1+a/b", "1"]
    for path, size in {"m": "8", "%6D/versions/1+a%2Fb": "2"}.items():
        config = get(f"/v2/models/{path}/config", old, UNLOADED)
        assert config["parameters"]["batchSize"]["string_value"] == size
    document = get("/openapi.json", old, UNLOADED)
    validate(document)
    routes = [path for path in document["paths"] if path.startswith("/predictions")]
    assert routes == ["/predictions/m/1%2Ba%2Fb", "/predictions/m", "/predictions/m/1"]


@pytest.mark.parametrize(
    ("method", "path", "status", "message"),
    [
        ("GET", "/v2/models/other", 404, "Model not found: other"),
        ("GET", "/v2/models/m/versions/2/config", 404, "no version 2. Ask for one of: 1"),
        ("GET", "/v2/models/m/stats", 404, "/metrics"),
        ("GET", "/v2/models/stats", 404, "/metrics"),
        ("GET", "/v2/models/m/other", 404, "no route"),
        ("GET", "/v2/repository/index", 405, "takes POST"),
        ("POST", "/v2/models/m", 405, "takes GET"),
    ],
)
def test_errors_have_the_protocols_key(method, path, status, message):
    assert answer(method, path, [UNLOADED]).status == status
    assert message in get(path, UNLOADED, method=method)["error"]


def test_a_model_may_be_named_as_a_route_is():
    for name in ("stats", "config", "versions"):
        assert get(f"/v2/models/{name}", replace(UNLOADED, name=name))["name"] == name


def test_the_index_counts_a_sleeping_model_as_ready():
    models = [replace(UNLOADED, name=state.value, state=state) for state in Availability]
    index = get("/v2/repository/index", *models, method="POST")
    assert [(each["name"], each["state"], each["reason"]) for each in index] == [
        ("asleep", "READY", "asleep"),
        ("failed", "UNAVAILABLE", "failed"),
        ("loading", "LOADING", ""),
        ("ready", "READY", ""),
    ]


def test_metadata_warns_when_it_is_incomplete():
    metadata = get("/v2/models/m", UNLOADED)
    assert [each["name"] for each in metadata["inputs"] + metadata["outputs"]] == [
        "image",
        "result",
    ]
    assert "not loaded yet" in metadata["warnings"][0]
    foreign = get("/v2/models/m", replace(UNLOADED, record=None))
    assert foreign["inputs"] == foreign["outputs"] == []
    assert "not built by servekit" in foreign["warnings"][0]


def test_a_tensor_model_is_described_before_it_loads():
    record, tensor = RECORD.model_copy(deep=True), TensorSpec(name="x", datatype="FP16", shape=[2])
    record.networks["model"].signature = Signature(inputs=[tensor], outputs=[tensor])
    model = replace(UNLOADED, record=record)
    assert "warnings" not in get("/v2/models/m", model)
    expected = {"name": "x", "data_type": "TYPE_FP16", "dims": [2], "optional": False}
    assert get("/v2/models/m/config", model)["input"] == [expected]


def test_many_models_share_their_reply_schema():
    record = RECORD.model_copy(update={"task": "ocr"})
    models = [replace(UNLOADED, name=f"m{number}", record=record) for number in range(200)]
    body = answer("GET", "/openapi.json", models).body
    assert body.count(b"in reading order") == 1
    assert body.count(b"responses/OcrReply") == 400


def test_the_routes_import_nothing_heavy():
    program = (
        "import sys; from servekit.api.routes import answer\n"
        "assert {answer('GET', path, []).status for path in ('/openapi.json', '/ui')} == {200}\n"
        "print(*sys.modules)"
    )
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not imported & {"numpy", "PIL", "torch"}
