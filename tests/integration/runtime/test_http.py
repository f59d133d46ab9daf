"""The predictions API, on a real TorchServe."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from servekit.common.input_files import image_files
from servekit.common.samples import sample
from servekit.runtime.cores import available_cores
from tests.support import COLOURS, plain, shared_data

RED = plain("red")
RED_TEXT = base64.b64encode(RED).decode()
COLOURS_URL = "/predictions/colours"


@pytest.fixture(autouse=True)
def no_worker_is_lost(server):
    def restarts():
        return sum(each.restarts for each in server.client.status().models)

    before = restarts()
    yield
    assert restarts() == before


def labels(reply):
    return [prediction["label"] for prediction in reply["predictions"]]


def together(http, url, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: http.post(url, **request), requests))


def test_resnet18_knows_a_cat_as_it_does_in_process(real_http, checkout):
    response = real_http.put("/predictions/resnet18", content=sample("cat.jpg"))
    assert response.headers["content-type"] == "application/json"
    assert labels(response.json())[0] in ("tabby", "tiger_cat", "Egyptian_cat")
    scores = [prediction["score"] for prediction in response.json()["predictions"]]
    assert len(scores) == 5
    assert scores == sorted(scores, reverse=True)
    with checkout.load("resnet18") as model:
        assert labels(model.answer([sample("cat.jpg")])[0]) == labels(response.json())


@pytest.mark.parametrize(
    ("url", "request_"),
    [
        (COLOURS_URL, {"content": RED, "headers": {"X-Top-K": "1"}}),
        (COLOURS_URL, {"content": RED, "headers": {"x-top-k": "1", "content-type": "text/plain"}}),
        (COLOURS_URL, {"files": {"data": RED}, "data": {"top_k": "1"}}),
        (
            COLOURS_URL,
            {"files": {"photo": ("a.txt", RED, "application/json")}, "data": {"top_k": 1}},
        ),
        (COLOURS_URL, {"json": {"image": RED_TEXT, "top_k": 1}}),
        (COLOURS_URL, {"json": {"image": f"data:image/jpeg;base64,{RED_TEXT}", "top_k": 1}}),
        (COLOURS_URL, {"json": {"data": RED_TEXT, "top_k": 1}}),
        (COLOURS_URL, {"data": {"data": RED_TEXT, "top_k": 1}}),
        (COLOURS_URL, {"content": RED_TEXT, "headers": {"X-Top-K": "1"}}),
        ("/models/colours/invoke?top_k=1", {"content": RED}),
    ],
)
def test_each_request_form_with_an_option(http, url, request_):
    assert labels(http.post(url, **request_).json()) == ["red"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COLOURS_URL, {"image": RED_TEXT}),
        ("/models/colours/invoke", {"image": RED_TEXT}),
        ("/v1/models/colours:predict", {"instances": [RED_TEXT]}),
        (
            "/v2/models/colours/infer",
            {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [RED_TEXT]}]},
        ),
    ],
)
def test_a_query_sets_an_option_and_a_misspelt_one_is_refused(http, route, body):
    answer = http.post(f"{route}?top_k=1", json=body, headers={"X-Top-K": "3"})
    assert "red" in answer.text and "blue" not in answer.text
    refusal = http.post(f"{route}?minscore=0.99", json=body)
    assert refusal.status_code == 400
    assert "minscore" in refusal.text and "min_score" in refusal.text


def test_a_version_can_be_named(http, server):
    url = f"{COLOURS_URL}/{server.model('colours').version}"
    assert labels(http.post(url, content=RED).json())[0] == "red"


def test_the_stock_reply_form(http):
    reply = http.post(COLOURS_URL, content=RED, headers={"X-Reply-Format": "stock"}).json()
    assert list(reply) == COLOURS
    assert sum(reply.values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("names", [["data"] * 4, ["z", "a", "m", "b"], ["images"] * 4])
def test_several_files_are_answered_in_the_order_sent(http, names):
    files = [plain("blue"), b"no image", plain("green"), RED]
    response = http.post(COLOURS_URL, files=list(zip(names, files, strict=True)))
    assert response.status_code == 200
    answers = [each.get("code") or labels(each)[0] for each in response.json()["results"]]
    assert answers == ["blue", 415, "green", "red"]


def test_a_data_uri_and_files_are_answered_in_the_order_sent(http):
    uri = ("data", (None, f"data:image/png;base64,{RED_TEXT}"))
    response = http.post(COLOURS_URL, files=[uri, ("data", plain("blue")), uri])
    assert [labels(each)[0] for each in response.json()["results"]] == ["red", "blue", "red"]


def test_kserves_v1_gets_a_prediction_for_each_instance_or_one_error(http):
    url, blue = "/v1/models/colours:predict", base64.b64encode(plain("blue")).decode()
    reply = http.post(url, json={"instances": [{"b64": blue}, {"data": RED_TEXT}]}).json()
    assert [labels(each)[0] for each in reply["predictions"]] == ["blue", "red"]
    response = http.post(url, json={"instances": [{"b64": blue}, {"b64": "bm90"}]})
    assert response.status_code == 415
    assert response.json()["error"].startswith("Image 2 of 2: ")


def test_images_always_gives_a_list(http):
    assert len(http.post(COLOURS_URL, files={"images": RED}).json()["results"]) == 1
    assert len(http.post(COLOURS_URL, json={"images": [RED_TEXT]}).json()["results"]) == 1
    assert http.post(COLOURS_URL, json={"images": []}).json() == {"results": []}


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"content": b""}, 400, "empty"),
        ({"content": sample("cat.jpg")[:5000]}, 400, "truncated"),
        ({"content": b"hello"}, 415, "not an image"),
        ({"content": b'{"image": '}, 400, "not valid JSON"),
        ({"json": {"image": "%%%"}}, 400, "not valid base64"),
        ({"json": {"image": "http://localhost/cat.jpg"}}, 400, "fetches no URLs"),
        ({"json": {"image": RED_TEXT, "top_k": 0}}, 400, "top_k can't be 0"),
        ({"json": {"image": RED_TEXT, "topk": 1}}, 400, "Did you mean 'top_k'"),
        ({"content": RED, "headers": {"X-Top-K": b"\xff"}}, 400, "top_k can't be"),
        ({"data": {"a": "b"}}, 400, "curl -T"),
        ({"content": plain("red", (2001, 2000))}, 413, "limit is 4"),
        ({"files": [("data", RED)] * 6}, 413, "6 images"),
        ({"content": RED + bytes(32 * 2**20)}, 413, "32 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(http, request_, status, words):
    response = http.post(COLOURS_URL, **request_)
    assert (response.status_code, response.json()["code"]) == (status, status)
    assert words in response.json()["message"]


def test_bad_requests_fail_alone_in_a_batch(http):
    bad = [{"content": b""}, {"content": b"text"}, {"content": RED[:60]}, {"json": {"image": 1}}]
    good = [
        {"content": plain((red, 0, 0)), "headers": {"describe": "True"}} for red in range(10, 14)
    ]
    responses = together(http, "/predictions/fragile", bad + good)
    assert [each.status_code for each in responses] == [400, 415, 400, 400, 200, 200, 200, 200]
    assert [each.json()["red"] for each in responses[4:]] == [10, 11, 12, 13]
    assert all("batch;desc=8" in each.headers["server-timing"] for each in responses)


def test_a_handlers_failure_costs_only_its_request(http, zoo):
    reds = [1, 2, 3, 5, 6, 7, 8, 9]  # see FRAGILE_HANDLER
    responses = together(
        http, "/predictions/fragile", [{"content": plain((r, 0, 0))} for r in reds]
    )
    assert [each.status_code for each in responses] == [500, 500, 400, 500, 500, 500, 413, 200]
    assert "batch;desc=8" in responses[-1].headers["server-timing"]
    assert "secret" not in responses[0].text
    assert "KeyError: 'a secret'" in zoo.run("logs", "-n", 500).stdout


def test_slow_work_ends_before_torchserve_would_kill_the_worker(http):
    slow = {"files": [("data", plain((4, 0, 0)))] * 20}
    heavy, light = together(http, "/predictions/fragile", [slow, {"content": RED}])
    assert light.json() == {"red": 255}
    assert heavy.json()["results"][0] == {"red": 4}
    assert heavy.json()["results"][-1]["type"] == "OutOfTime"


def test_128_clients_at_once_each_get_their_own_answer(real_http):
    photos = [sample("cat.jpg"), sample("coffee.jpg")]
    alone = [labels(real_http.post("/predictions/resnet18", content=p).json())[0] for p in photos]
    responses = together(real_http, "/predictions/resnet18", [{"content": p} for p in photos * 64])
    assert [labels(response.json())[0] for response in responses] == alone * 64


def test_every_real_format_is_answered(real_http):
    answers = {}
    for path in image_files(shared_data("formats")):
        response = real_http.post("/predictions/resnet18", content=path.read_bytes())
        assert response.status_code == 200, path
        answers[path.name] = labels(response.json())
    assert len(answers) > 90
    portraits = [best for name, best in answers.items() if name.startswith("hopper")]
    assert all({"suit", "bow_tie", "military_uniform"} & set(best) for best in portraits)


def test_the_settings_in_force_are_the_yamls(real):
    description = real.server.client.describe("resnet18", ask_worker=True)
    record = real.server.model("resnet18").record
    assert (description["batchSize"], description["maxBatchDelay"]) == (record.batch_size, 1)
    assert description["maxWorkers"] == available_cores()
    assert description["customizedMetadata"]["threads"] == 1
    assert description["customizedMetadata"]["shared_engine"] is False


def test_nothing_can_be_registered_over_http(server, zoo):
    with httpx.Client(base_url=server.state.management_url, trust_env=False) as management:
        url = zoo.archive("colours").as_uri()
        assert management.post("/models", params={"url": url}).status_code == 405
        refusal = management.post("/workflows", params={"url": url.replace(".mar", ".war")})
    assert "does not match any allowed URL" in refusal.text


def test_the_server_listens_on_loopback_only(zoo, server):
    sockets = [s for process in zoo.server_processes() for s in process.net_connections("inet")]
    addresses = [each.laddr.ip for each in sockets if each.status == "LISTEN"]
    assert [address.removeprefix("::ffff:") for address in addresses] == ["127.0.0.1"] * 5


def test_good_requests_are_not_logged(http, server):
    before = server.logs.tail(10_000)
    http.post(COLOURS_URL, content=RED)
    assert server.logs.tail(10_000) == before


def test_status_and_predict_print_for_people(real):
    assert real.server.state.inference_url in real.run("status", "--ready").stdout
    status = real.run("status", "resnet18").stdout
    assert "hf:timm/resnet18.a1_in1k, openvino int8 on cpu" in status

    real.write("red.png", RED)
    done = real.run("predict", "colours", "gone.png", "red.png", "-o", "top_k=1", expect=1)
    assert done.stdout == "red.png\n  100.0%  red\n"
    assert "gone.png" in done.stderr
    assert labels(json.loads(real.run("predict", "colours", "red.png", "--json").stdout)) == COLOURS
    assert "Did you mean 'colours'" in real.run("predict", "colors", "red.png", expect=1).stderr
