"""The health, metadata and versioned routes, as standard clients and validators see them."""

import json
import subprocess

import numpy as np
import pytest
import tritonclient.http as triton
from openapi_spec_validator import validate
from tritonclient.utils import InferenceServerException

from loadtests.study.environments import python_with
from tests.support import plain

KSERVE = """
import asyncio, base64, json, sys
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def main(url, image):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    request = InferRequest("colours", [InferInput("image", [1], "BYTES", [image])])
    reply = await client.infer(url, request, model_name="colours")
    health = [client.is_server_live(url), client.is_server_ready(url)]
    health.append(client.is_model_ready(url, "colours"))
    labels = reply.get_output_by_name("labels").data
    print(json.dumps([await asyncio.gather(*health), labels[0]]))

asyncio.run(main(sys.argv[1], base64.b64encode(sys.stdin.buffer.read()).decode()))
"""


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.state.inference_url.partition("//")[2]) as client:
        yield client


def test_tritonclient_finds_a_model_and_calls_a_version(client, server):
    version = server.model("colours").version
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("colours", version)
    assert not client.is_model_ready("colours", "absent")
    assert client.get_server_metadata()["name"] == "servekit"
    assert {each["name"] for each in client.get_model_repository_index()} == {*server.state.models}
    metadata = client.get_model_metadata("colours", version)
    assert (metadata["versions"], metadata["inputs"][0]["datatype"]) == ([version], "BYTES")
    assert client.get_model_config("colours")["input"][0]["data_type"] == "TYPE_STRING"

    image = triton.InferInput(metadata["inputs"][0]["name"], [1], "BYTES")
    image.set_data_from_numpy(np.array([plain("green")], object))
    assert client.infer("colours", [image], version).as_numpy("labels")[0, 0] == b"green"
    with pytest.raises(InferenceServerException, match="Model not found: absent"):
        client.infer("absent", [image])


@pytest.mark.rivals
def test_kserves_client_checks_health_and_predicts(server, tmp_path):
    command = [python_with(["kserve"], tmp_path), "-c", KSERVE, server.state.inference_url]
    printed = subprocess.check_output(command, input=plain("blue"))
    assert json.loads(printed.splitlines()[-1]) == [[True] * 3, "blue"]


def test_the_openapi_document_is_valid_and_lists_each_handlers_options(real_http):
    validate(document := real_http.get("/openapi.json").json())
    for model, option in (("colours", "top_k"), ("ocr", "pages")):
        parameters = document["paths"][f"/predictions/{model}"]["post"]["parameters"]
        assert option in {each.get("name") for each in parameters}
