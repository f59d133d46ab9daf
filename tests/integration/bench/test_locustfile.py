"""The suite under plain Locust: headless, with the web UI, and with workers."""

import json
import re
import subprocess
import time

import httpx
import pytest

from tests.support import BIN, ENVIRONMENT, free_port, wait_for

LOCUST = ["locust", "-f", "loadtests/locustfile.py", "--only-summary"]


def headless(folder, url, *arguments, expect=0):
    usual = ["--headless", "-u", 4, "-r", 50, "-t", "2s", "--warm-up", 0.1, "--out", "plain"]
    done = folder.shell([*LOCUST, "-H", url, *usual, *arguments], expect)
    return done.stdout + done.stderr


def saved(folder):
    return json.loads((folder.root / "plain/result.json").read_text())


def raw_count(folder):
    return len((folder.root / "plain/samples.jsonl").read_text().splitlines())


def test_a_mix_on_torchserve_with_the_management_api_apart(real):
    mix = ("--models", "resnet18=2,ocr,moderator", "-u", 5, "-t", "6s")
    output = headless(real, real.server.state.inference_url, *mix)
    assert '{"ClassifierUser": 2, "ManagementUser": 1, "OcrUser": 1, "OtherModelUser": 1}' in output
    result = saved(real)
    assert result["intervals"] == "within-run"
    assert result["summary"]["errors"] == 0
    assert all(each["requests"] for each in result["models"].values())
    assert result["summary"]["requests"] == sum(m["requests"] for m in result["models"].values())
    assert set(result["management"]) == {"list (management)", "describe (management)"}
    assert (
        result["settings"]["resnet18"]["batchSize"]
        == real.server.model("resnet18").record.batch_size
    )


def test_workers_are_scaled_when_asked_and_then_restored(zoo, server):
    scaling = ("--models", "colours", "--scale-workers", 2, "-t", "5s", "--max-error-rate", 1)
    headless(zoo, server.state.inference_url, *scaling)
    scaled = saved(zoo)["management"]["scale (management)"]
    assert (scaled["requests"], scaled["errors"]) == (1, 0)
    assert wait_for(lambda: len(server.client.describe("colours")["workers"]) == 1)


def test_every_workers_samples_are_gathered_even_the_slow_last_ones(folder, stub):
    server = stub(lambda stub, number: time.sleep(1.2 if number % 10 == 0 else 0.02))
    port = free_port()
    loopback = (
        "--master-bind-host",
        "127.0.0.1",
        "--master-bind-port",
        port,
        "--master-port",
        port,
    )
    headless(folder, server.url, "--processes", 2, "-t", "4s", *loopback)
    # Each of the three processes sends one request before the test.
    assert raw_count(folder) == len(server.files) - 3


@pytest.mark.parametrize(
    ("reply", "arguments", "words"),
    [
        (None, ["--warm-up", 10, "-t", "1s"], "No steady window"),
        (None, ["-r", 1, "-u", 50, "-t", "1s"], "No steady window"),
        (None, ["--p95", 5], "p95 within 5 ms at 4 users, closed loop: MISSED"),
        (None, ["--models", "a=b"], "--models can't be"),
        ((200, "<html>"), [], "no successful request"),
    ],
)
def test_what_makes_it_exit_1(folder, stub, reply, arguments, words):
    server = stub(lambda *_: time.sleep(0.01) or reply)
    assert words in headless(folder, server.url, *arguments, expect=1)


def test_the_error_rate_decides_and_not_a_single_error(folder, stub):
    url = stub(lambda stub, number: time.sleep(0.01) if number % 10 else (503, "busy")).url
    assert "1.00%: MISSED" in headless(folder, url, expect=1)
    assert "20.00%: met" in headless(folder, url, "--max-error-rate", 0.2)


def test_too_few_samples_get_no_verdict_and_a_time_to_run_for(folder, stub):
    url = stub(lambda *_: time.sleep(0.1)).url
    output = headless(folder, url, "--p99", 5000, expect=1)
    assert re.search(r"p99 within 5000 ms .*: can't tell.* Measure for \d+ s in all", output)
    assert "MISSED" not in output


@pytest.mark.parametrize("processes", [0, 2])
def test_a_traffic_file_sets_the_rates_whatever_the_users(folder, stub, processes):
    folder.write("traffic.csv", "model,rate,p99_ms\nhot,60,\nquiet,6,5000\n")
    port, spread = free_port(), ["--processes", processes, "--master-bind-host", "127.0.0.1"]
    spread += ["--master-bind-port", port, "--master-port", port]
    arguments = ("--traffic", "traffic.csv", "-t", "5s", *(spread if processes else []))
    assert "Can't tell for 1 of 2 models: quiet" in headless(folder, stub().url, *arguments)
    result = saved(folder)
    assert result["load"] == {"mode": "rate", "amount": 66}
    assert 42 < result["models"]["hot"]["throughput"]["value"] < 78
    assert 1 < result["models"]["quiet"]["throughput"]["value"] < 14


def test_a_task_that_no_user_class_names_goes_to_the_class_for_json(folder, stub):
    path = folder.root / "loadtests/locustfile.py"
    path.write_text(path.read_text().replace('("classifier",)', '("another task",)'))
    output = headless(folder, stub().url)
    assert '"OtherModelUser": 4' in output
    assert saved(folder)["targets"][0]["reply"] == "classifier"  # so replies are still checked
    assert saved(folder)["summary"]["requests"] > 0


def test_a_server_that_dies_ends_the_test(folder, stub):
    server = stub(lambda stub, number: stub.die() if number == 200 else time.sleep(0.01))
    assert "has died" in headless(folder, server.url, "-t", "500s", expect=1)
    assert raw_count(folder) > 150


def test_the_web_ui_runs_one_test_after_another_and_follows_the_user_count(folder, stub):
    server, port = stub(), free_port()
    web = ["--web-host", "127.0.0.1", "--web-port", str(port)]
    process = subprocess.Popen(
        [BIN / LOCUST[0], *LOCUST[1:], *web], cwd=folder.root, env=ENVIRONMENT
    )
    try:
        retrying = httpx.HTTPTransport(retries=7)
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", transport=retrying, timeout=60
        ) as ui:
            assert "max_error_rate" in ui.get("/").text
            for users, stops in ((2, True), (6, False), (3, True)):  # the last scales down
                fields = {"host": server.url, "user_count": users, "spawn_rate": 50}
                ui.post("/swarm", data=fields | {"warm_up": 0.2, "out": "plain"}).raise_for_status()
                enough = len(server.files) + 150 * users
                wait_for(lambda enough=enough: len(server.files) > enough)
                if not stops:
                    continue
                ui.post("/stop").raise_for_status()
                assert saved(folder)["load"]["amount"] == users
                assert saved(folder)["failure"] is None
    finally:
        process.terminate()
        process.wait(60)
