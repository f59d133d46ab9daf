"""Every request gets its own answer, whatever its neighbours, its client and its worker do."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.front import Visitor, puppet
from tests.in_process import QuickFolder
from tests.support import wait_for

pytestmark = pytest.mark.xdist_group("front")


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = QuickFolder.create(tmp_path_factory.mktemp("front"))
    config = folder.project.config
    limits = "-Dservekit.silenceSeconds=2 -Dservekit.idleSeconds=4 -Dservekit.quarantineSeconds=3"
    config.write_text(config.read_text().replace("vmargs=", f"vmargs={limits} "))
    puppet(folder, "many", minWorkers=4, maxWorkers=4)
    puppet(folder, "batching", batchSize=4, maxBatchDelay=1500)
    puppet(folder, "busy", batchSize=4, maxBatchDelay=20, minWorkers=2, maxWorkers=2)
    puppet(folder, "single", jobQueueSize=3)
    puppet(folder, "hasty", responseTimeout=1, batchSize=2, maxBatchDelay=1500)
    puppet(folder, "flaky")
    puppet(folder, "ticketed", useJobTicket=True)
    with folder.serving():
        yield Visitor(folder)


@contextmanager
def held(front, model):
    """Keep one of the model's workers busy."""
    hold = front.folder.root / "hold"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(front.ask, model, hold)
        wait_for(hold.exists)
        try:
            yield pool
        finally:
            hold.unlink()
        assert running.result().status_code == 200


def test_pipelined_replies_come_in_the_order_of_their_requests(front):
    bodies = [f"sleep {0.08 - n / 100:.2f}" for n in range(8)]  # the last would be ready first
    with front.connection() as connection:
        for body in bodies:
            connection.post("many", body)
            connection.post("nobody", body)
        for body in bodies:
            assert connection.reply() == (200, f"many {body}")
            assert connection.reply()[0] == 404  # and the connection lives on


def test_a_worker_that_dies_as_its_batch_fills_loses_no_request(front):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(front.ask, "batching")
        wait_for(lambda: front.status("batching").queued)
        os.kill(*front.pids("batching"), signal.SIGKILL)
        assert waiting.result().text == "batching hello"


def test_a_dead_workers_batch_is_run_again(front):
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(front.ask, "batching", f"sleep 0.3 #{n}") for n in range(4)]
        wait_for(lambda: any(each.is_busy for each in front.status("batching").workers))
        os.kill(*front.pids("batching"), signal.SIGKILL)
        assert [r.result().text for r in replies] == [f"batching sleep 0.3 #{n}" for n in range(4)]


def test_a_request_that_crashes_its_worker_fails_alone_and_is_then_refused(front):
    bodies = ["crash" if n % 40 == 5 else f"good {n}" for n in range(240)]
    with ThreadPoolExecutor(12) as pool:
        replies = dict(enumerate(pool.map(lambda body: front.ask("busy", body), bodies)))
    bad = [replies.pop(n).json() for n, body in enumerate(bodies) if body == "crash"]
    assert all(reply.text == f"busy good {n}" for n, reply in replies.items())
    assert {(each["code"], each["type"]) for each in bad} == {
        (500, "WorkerCrashed"),
        (422, "Quarantined"),
    }
    assert "Segmentation fault" in next(each["message"] for each in bad if each["code"] == 500)
    assert front.metric("servekit_worker_restarts_total", model_name="busy") >= 2
    detail = front.folder.call("status", "busy").stdout
    assert " crash" in detail
    assert "restarts    0" not in detail
    wait_for(lambda: front.ask("busy", "crash").status_code == 500)  # the quarantine ends


def test_a_request_that_hangs_its_worker_times_out_alone(front):
    with ThreadPoolExecutor() as pool:
        slow, good = pool.map(lambda body: front.ask("hasty", body), ["sleep 30", "hello"])
    assert good.text == "hasty hello"
    assert (slow.status_code, slow.json()["type"]) == (504, "WorkerTimeout")
    assert "responseTimeout of 1 s" in slow.json()["message"]


def test_a_model_that_cannot_load_says_why_and_recovers(front):
    broken = front.folder.write("flaky.broken", "")
    os.kill(*front.pids("flaky"), signal.SIGKILL)
    refusal = front.ask("flaky")
    assert (refusal.status_code, refusal.json()["type"]) == (503, "ModelUnavailable")
    assert "OSError: the licence server is down" in refusal.json()["message"]
    assert refusal.headers["Retry-After"]
    routes = [
        "/v2/models/flaky/ready",
        "/v2/health/ready",
        "/v2/models/many/ready",
        "/v2/health/live",
    ]
    assert [front.http.get(each).status_code for each in routes] == [503, 503, 200, 200]
    assert "licence server" in front.folder.call("status", "--ready", expect=1).stdout
    broken.unlink()
    wait_for(lambda: front.http.get("/v2/health/ready").is_success)  # with no request to wake it
    assert front.ask("flaky").text == "flaky hello"


def test_work_that_nobody_waits_for_never_reaches_a_worker(front):
    with held(front, "single") as pool:
        for _ in range(20):  # far more than the queue holds
            with front.connection() as connection:
                connection.post("single", "departed")
                connection.leave()
        wait_for(lambda: front.status("single").queued == 0)
        late = front.ask("single", "late", headers={"X-Deadline-Ms": "50"})
        assert (late.status_code, late.json()["type"]) == (504, "DeadlineExceeded")
        patient = pool.submit(front.ask, "single", "patient", headers={"X-Deadline-Ms": "60000"})
        wait_for(lambda: front.status("single").queued == 1)
    assert patient.result().text == "single patient"
    assert "departed" not in front.seen("single")
    assert "late" not in front.seen("single")
    assert front.ask("single", headers={"X-Deadline-Ms": "soon"}).status_code == 400


def test_a_full_queue_says_so_while_health_is_answered(front):
    def counts():
        return (
            front.metric("servekit_refusals_total", model_name="single", reason="queue_full"),
            front.metric("servekit_request_seconds_count", model_name="single", status="503"),
        )

    refusals, replies = counts()  # another test's burst may have filled the queue
    with held(front, "single") as pool:
        queued = [pool.submit(front.ask, "single") for _ in range(3)]
        wait_for(lambda: front.metric("servekit_queue_depth", model_name="single") == 3)
        refusal = front.http.post("/v2/models/single/infer", content="hello")
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
        assert refusal.json()["type"] == "ServiceUnavailableException"
        assert "queue of 3 requests is full" in refusal.json()["error"]
        assert front.http.get("/v2/models/single/ready").json()["ready"]
        front.folder.call("status", "--ready")
    assert [each.result().status_code for each in queued] == [200] * 3
    assert counts() == (refusals + 1, replies + 1)


@pytest.mark.parametrize(
    ("version", "header", "stays"),
    [
        ("1.1", "Connection: close", False),
        ("1.0", "Accept: */*", False),
        ("1.0", "Connection: keep-alive", True),
    ],
)
def test_a_connection_lasts_as_its_client_asks(front, version, header, stays):
    with front.connection() as connection:
        connection.post("many", "one", header, version=version)
        assert connection.reply() == (200, "many one")
        if stays:
            connection.post("many", "two", "Connection: close")
            assert connection.reply() == (200, "many two")
        assert connection.has_ended()


def test_silent_connections_are_closed(front):
    starts = [b"", b"POST /predictions/many HTTP/1.1\r\nContent-Le"]
    with ExitStack() as stack:
        connections = [stack.enter_context(front.connection()) for _ in starts]
        for connection, start in zip(connections, starts, strict=True):
            connection.socket.sendall(start)
        assert all(connection.has_ended() for connection in connections)


@pytest.mark.parametrize(
    "text",
    [
        b"nonsense\r\n\r\n",
        b"POST /predictions/many HTTP/1.1\r\nContent-Length: many\r\n\r\n",
        b"POST /predictions/many HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"GET /predictions/many?a=%zz HTTP/1.1\r\n\r\n",
    ],
)
def test_malformed_http_gets_a_400(front, text):
    with front.connection() as connection:
        connection.socket.sendall(text)
        status, body = connection.reply()
    assert (status, json.loads(body)["type"]) == (400, "BadRequest")


def test_a_body_that_curl_labels_as_a_form_arrives_whole(front):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for body in ('{"a": "b=c&d"}', "%zz\r\n"):
        assert front.ask("many", body, headers=form).text == f"many {body}"


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("multipart/form-data", "--b--"),
        (
            "multipart/form-data; boundary=b",
            '--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1',
        ),
        (
            "multipart/form-data; boundary=b",
            "--b\r\nContent-Disposition: form-data\r\n\r\n1\r\n--b--",
        ),
        ("application/x-www-form-urlencoded", "a=%zz"),
    ],
)
def test_a_malformed_form_gets_a_400(front, kind, body):
    reply = front.ask("many", body, headers={"Content-Type": kind})
    assert (reply.status_code, reply.json()["type"]) == (400, "BadRequest")


@pytest.mark.parametrize(
    "route",
    [
        "/predictions/many/1.0",
        "/explanations/many",
        "/models/many/invoke",
        "/invocations?model_name=many",
        "/many/1.0/predict",
        "/v1/models/many:predict",
        "/v2/models/many/versions/1.0/infer",
    ],
)
def test_every_prediction_route_reaches_the_model(front, route):
    assert front.http.post(route, content="hello").text == "many hello"


def test_an_unknown_model_or_version_makes_no_series(front):
    assert front.ask("made-up").json()["type"] == "ModelNotFoundException"
    assert front.ask("many/made-up").json()["type"] == "ModelVersionNotFoundException"
    assert "made-up" not in front.server.client.metrics()


def test_a_model_that_needs_torchserves_own_workers_is_served(front):
    assert wait_for(lambda: front.ask("ticketed").text == "ticketed hello")
    assert front.status("ticketed").can_answer


def test_scaling_down_loses_no_request(front):
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(front.ask, "many", "sleep 1") for _ in range(4)]
        wait_for(lambda: sum(each.is_busy for each in front.status("many").workers) > 1)
        front.server.client.scale("many", 1)
        assert [each.result().status_code for each in replies] == [200] * 4
    wait_for(lambda: len(front.status("many").workers) == 1)
    front.server.client.scale("many", 4)
    wait_for(lambda: len(front.pids("many")) == 4)


@pytest.mark.parametrize("line", ["[EXIT]0", "[EXIT] through the door", "[PID]1"])
def test_a_handler_may_print_any_line(front, line):
    before = front.pids("single")
    assert front.ask("single", line).text == f"single {line}"
    wait_for(lambda: any(each.endswith(line) for each in front.server.logs.tail(100)))
    assert front.ask("single").is_success
    assert front.pids("single") == before


HEAD = "POST /predictions/single HTTP/1.1\r\n"
CHUNKED = f"{HEAD}Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "request_text",
    [
        f"{HEAD}Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        f"{HEAD}Content-Length: 0\r\nContent-Length: 0\r\n\r\n",
        f"{HEAD}Content-Length: +0\r\n\r\n",
        f"{HEAD}Content-Length : 0\r\n\r\n",
        f"{HEAD}\x0bTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        f"{HEAD}Transfer-Encoding: chunked, gzip\r\n\r\n0\r\n\r\n",
        f"{HEAD}Accept: a\r\n Content-Length: 0\r\n\r\n",
        f"{HEAD}Accept: a\nContent-Length: 0\r\n\r\n",
        f"{HEAD}Host: localhost\r\nHost: other\r\n\r\n",
        f"\0{HEAD}\r\n",
        f"{CHUNKED.replace('1.1', '1.0')}0\r\n\r\n",
        f"{CHUNKED}1;a\nb\r\n0\r\n\r\n",
        f'{CHUNKED}1;a="\r\nb\r\n0\r\n\r\n',
        f"{CHUNKED}1\r\nabc\r\n0\r\n\r\n",
        f"{CHUNKED}100000001\r\na\r\n0\r\n\r\n",
        f"{CHUNKED}0\r\nContent-Length: 1\r\n\r\n",
    ],
    ids=range(16),
)
def test_ambiguous_framing_is_refused_and_nothing_after_it_is_read(front, request_text):
    with front.connection() as connection:
        good = f"{CHUNKED}2;a=b\r\nhi\r\n0\r\nNote: c\r\n\r\n\r\n"
        smuggled = f"{HEAD}Content-Length: 8\r\n\r\nsmuggled"
        connection.socket.sendall(f"{good}{request_text}{smuggled}".encode())
        assert connection.reply() == (200, "single hi")
        assert connection.reply()[0] == 400
    assert front.ask("single").is_success
    assert "smuggled" not in front.seen("single")
