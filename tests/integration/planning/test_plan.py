"""`servekit plan` with real servers, Locust, kubectl, nginx and Prometheus."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import kubernetes_validate
import pytest
import yaml

from loadtests.copies import copy_as
from servekit.bench.load.traffic_file import read_traffic
from servekit.cli import planning
from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.planning import calibration, profiler
from servekit.planning.other_load import OtherLoad
from servekit.planning.overlays import router_config
from servekit.planning.profiles import graph_key
from servekit.planning.result import FleetPlan
from servekit.runtime.cores import available_cores
from tests.foreign import foreign
from tests.in_process import QuickFolder
from tests.support import free_port, is_listening, plain, processes_in, program, started, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("plan")]
QUICK = ("--calibrate", 0, "--other-load", 100)  # other tests run beside these

# Each request holds the one worker for as long as a file says, so a machine can answer 20 a second.
NAPPER = """
import time

def handle(batch, context):
    time.sleep(float(open("FOLDER/seconds").read()) * len(batch or []))
    return [{"by": "NAME"}] * len(batch or [])
"""


def saved(folder, out):
    return FleetPlan.model_validate_json((folder.root / out / "plan.json").read_bytes())


@pytest.fixture(scope="module")
def planned(tmp_path_factory, zoo):
    folder = QuickFolder.create(tmp_path_factory.mktemp("plan"))
    folder.write("seconds", "0.05")
    handler = NAPPER.replace("FOLDER", str(folder.root))
    foreign(folder, "nap", "nap", "model_store/nap.mar", handler)
    for name in ("a.b", "a-b", "A-b"):
        copy_as(Archive.read(zoo.archive("colours")), name, folder.project.store)
    folder.write("red/a.png", plain("red"))
    folder.write("traffic.csv", "model,rate,p99_ms\nnap,20,900\na.b,2,900\na-b,0,\nA-b,1,0.001\n")
    with patch.object(profiler, "RUN_SECONDS", 1):
        arguments = ("--images", "red", "--memory", "1G", "--price", 0.1, "--spare", 1, *QUICK)
        folder.done = folder.call("plan", "traffic.csv", *arguments, "--out", "out", expect=1)
    return folder


def test_the_answer_splits_a_hot_model_and_names_an_impossible_target(planned):
    assert "4 models need 2 machines and 1 spare; one each would take 5." in planned.done.stdout
    assert "a month costs 219, against 438" in planned.done.stdout
    assert "A-b can't meet 0.001 ms on any number of machines" in planned.done.stderr
    fields = json.loads((planned.root / "out/plan.json").read_text())
    assert fields["format"] == 1
    assert [each["models"]["nap"]["rate"] for each in fields["machines"]] == [10, 10]
    assert all(100 < each["models"]["nap"]["p99_ms"] < 900 for each in fields["machines"])
    assert all(1.2 <= each["headroom"] < 2 for each in fields["machines"])
    assert not processes_in(planned.project.state)


def test_copies_of_a_graph_are_profiled_once_and_a_second_plan_profiles_nothing(planned, zoo):
    assert planned.done.stdout.count("Profiling") == 2
    again = planned.call(
        "plan", "--images", "red", "--cores", 64, "--out", "more", *QUICK, expect=1
    )
    assert "Profiling" not in again.stdout
    assert "by extrapolation" in again.stdout
    assert "Run it on the kind" in planned.call("plan", "--cores", 999, "--prove", expect=1).stderr
    colours, moderator = (Archive.read(zoo.archive(name)) for name in ("colours", "moderator"))
    assert graph_key(colours) != graph_key(moderator)


def test_a_proof_that_misses_corrects_the_plan(planned, monkeypatch):
    monkeypatch.setattr(planning, "_RUNS", 1)
    monkeypatch.setattr(planning, "WARM_UP_SECONDS", 0.2)
    planned.write("one.csv", "model,rate,p99_ms,images\nnap,10,900,red\n")
    planned.write("seconds", "0.15")  # three times what was profiled
    done = planned.call("plan", "one.csv", "--prove", "--duration", 5, "--out", "proved", *QUICK)
    assert "MISSED the target of nap" in done.stdout
    plan = saved(planned, "proved")
    first, *_, last = plan.proofs
    assert (first.planned_machines, first.missed, last.missed) == (1, ["nap"], [])
    assert first.models["nap"].predicted_p99_ms < 900
    assert len(plan.machines) > 1
    assert (planned.root / "proved" / last.folder / "report.html").exists()


def test_a_calibration_gives_the_headroom_an_interval(planned, monkeypatch):
    monkeypatch.setattr(planning, "WARM_UP_SECONDS", 0.2)
    monkeypatch.setattr(calibration, "_LOADS", (0.5,))
    monkeypatch.setattr(profiler, "RUN_SECONDS", 1)
    planned.write("quick/a.png", plain("blue"))
    planned.write("quick.csv", "model,rate,p99_ms,images\nnap,10,400,quick\n")
    for seconds, length in ((0.008, 0), (0.013, 12)):
        planned.write("seconds", str(seconds))
        planned.call("plan", "quick.csv", *QUICK, "--calibrate", length, "--out", f"in-{length}")
    (before,), (after,) = (saved(planned, each).machines for each in ("in-0", "in-12"))
    assert before.headroom_low is None
    assert after.headroom_low <= after.headroom <= after.headroom_high
    assert saved(planned, "in-12").calibration.value is not None


def test_a_measurement_beside_other_work_is_repeated_and_then_refused():
    said, server = [], SimpleNamespace(process_ids=list)
    with (
        started([sys.executable, "-c", "while True: pass"]),
        pytest.raises(UserError, match="--other-load"),
    ):
        OtherLoad(0.05 / available_cores(), said.append).measure(server, lambda: time.sleep(0.5))
    assert len(said) == 2


def test_the_report_opens_offline_with_the_answer_first(planned, browser):
    page = browser.new_page(offline=True, viewport={"width": 400, "height": 800})
    page.goto((planned.root / "out/report.html").as_uri())
    assert page.inner_text("h1").startswith("4 models need 2 machines")
    assert "A-b can't meet" in page.inner_text("p.bad")
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 2
    assert page.locator(".machine").count() == 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_overlays_routes_reach_two_real_servers_through_nginx(planned, tmp_path):
    built = subprocess.check_output(
        [program("kubectl"), "kustomize", planned.root / "out/kubernetes"]
    )
    manifests = list(yaml.safe_load_all(built))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in manifests}
    assert "HorizontalPodAutoscaler" not in {kind for kind, _ in by_name}
    pods = {n: m["spec"]["template"] for (kind, n), m in by_name.items() if kind == "Deployment"}
    (config,) = (m["data"]["nginx.conf"] for m in manifests if "route1" in str(m.get("data")))
    plan, port, servers = saved(planned, "out"), free_port(), []
    assert config == router_config(plan, ["servekit-machine-1", "servekit-machine-2"])
    planned.write("seconds", "0")
    with ExitStack() as stack:
        for name in ("servekit-machine-1", "servekit-machine-2"):
            selector = by_name["Service", name]["spec"]["selector"].items()
            assert [n for n, p in pods.items() if selector <= p["metadata"]["labels"].items()] == [
                name
            ]
            folder = QuickFolder.create(tmp_path / name)
            folder.project.store.symlink_to(planned.project.store)
            arguments = pods[name]["spec"]["containers"][0]["args"]
            own = arguments[arguments.index("--memory=1024M") :]
            servers.append(stack.enter_context(folder.serving(*own)))
            config = config.replace(name, servers[-1].state.inference_url.removeprefix("http://"))
        (path := tmp_path / "nginx.conf").write_text(
            config.replace("n 8000", f"n 127.0.0.1:{port}")
        )
        stack.enter_context(started([program("nginx"), "-e", "stderr", "-p", tmp_path, "-c", path]))
        wait_for(lambda: is_listening(port))
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
        for name in ("a.b", "a-b", "A-b"):
            for route in ("/predictions/{}?top_k=1", "/models/{}/invoke", "/v2/models/{}/infer"):
                reply = http.post(route.format(name), content=plain("red"))
                assert reply.json()["predictions"][0]["label"] == f"{name}/red"
        for route in ("/predictions/aXb", "/predictions/napkin", "/models"):
            assert "The plan has no such" in http.post(route).json()["message"]
        assert all(http.post("/predictions/nap", content="x").is_success for _ in range(20))
        counted = 'servekit_request_seconds_count{model_name="nap"'
        lines = [line for each in servers for line in each.client.metrics().splitlines()]
        counts = [float(each.split()[-1]) for each in lines if each.startswith(counted)]
        assert list(filter(None, counts)) == [10, 10]


@pytest.fixture
def echo(tmp_path):
    folder = QuickFolder.create(tmp_path / "served")
    foreign(folder, "hello", path="model_store/echo.mar")
    with folder.serving() as server:
        yield server


def test_peak_rates_come_from_a_real_prometheus(echo, tmp_path):
    """It holds a made-up peak of two days ago, on two servers, and scrapes a real one now."""
    lines, then = [], int(time.time()) - 2 * 86400
    for instance in ("one", "two"):
        total = 0
        for step in range(120):
            total += 30 * (20 if 40 <= step < 60 else 1)
            labels = f'model_name="old",status="200",instance="{instance}"'
            lines.append(f"servekit_request_seconds_count{{{labels}}} {total} {then + 30 * step}")
    folder, address = QuickFolder.create(tmp_path), f"127.0.0.1:{free_port()}"
    folder.write("past.txt", "\n".join([*lines, "# EOF\n"]))
    folder.shell(
        [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "past.txt", "data"]
    )
    targets = [{"targets": [echo.state.metrics_url.removeprefix("http://")]}]
    job = {"job_name": "a", "scrape_interval": "500ms", "static_configs": targets}
    folder.write("prometheus.yml", yaml.dump({"scrape_configs": [job]}))
    flags = f"--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={address}"

    def has_a_live_rate():
        echo.client.predict("echo", b"x")
        with suppress(httpx.TransportError, ValueError):
            query = {"query": "rate(servekit_request_seconds_count[2m]) > 0"}
            reply = httpx.get(f"http://{address}/api/v1/query", params=query, trust_env=False)
            return reply.json()["data"]["result"]

    with started([program("prometheus"), *flags.split()], cwd=tmp_path):
        wait_for(has_a_live_rate)
        folder.call("plan", "--from-prometheus", address)
        rates = {each.model: each.rate for each in read_traffic(tmp_path / "traffic.csv")}
        assert rates["old"] == pytest.approx(40)
        assert rates["echo"] > 0
        folder.call("plan", "day.csv", "--from-prometheus", address, "--days", 1)
        assert "old" not in (tmp_path / "day.csv").read_text()
        assert "may hold your" in folder.call("plan", "--from-prometheus", address, expect=1).stderr
        wrong = folder.call("plan", "x.csv", "--from-prometheus", f"a:secret@{address}/x", expect=1)
        assert "answered 404" in wrong.stderr
        assert "secret" not in wrong.stderr
