"""Registering and removing models through the management API, and who may ask."""

import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.front import Visitor, puppet
from tests.in_process import QuickFolder
from tests.support import wait_for


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = QuickFolder.create(tmp_path_factory.mktemp("registry"))
    folder.configure("allowed_hosts=Models.example\ncors_allowed_origin=https://app.example")
    with folder.serving("--allow-deploy", puppet(folder, "steady")):
        yield Visitor(folder)


def register(site, name):
    """Unpack a puppet where the server loads from, and wait for its worker."""
    store = site.server.state.temp / "store"
    zipfile.ZipFile(puppet(site.folder, name)).extractall(store / name)
    url = f"{site.server.state.management_url}/models?url={name}&initial_workers=1"
    return httpx.post(url, trust_env=False, timeout=30)


def test_a_registration_that_fails_to_load_is_undone_and_holds_nothing_up(site):
    broken = site.folder.write("unlucky.broken", "")
    assert register(site, "unlucky").is_server_error
    assert site.ask("steady").text == "steady hello"
    assert site.ask("unlucky").status_code == 404
    broken.unlink()
    assert register(site, "unlucky").is_success
    assert site.ask("unlucky").text == "unlucky hello"


def test_a_version_that_is_registered_again_while_it_drains_answers(site):
    client, hold = site.server.client, site.folder.root / "hold"
    assert register(site, "twice").is_success
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(site.ask, "twice", hold)
        wait_for(hold.exists)
        removing = pool.submit(client.unregister, "twice", "1.0")
        try:
            wait_for(lambda: "twice" not in client.list_models())
            assert register(site, "twice").is_success
            assert site.ask("twice").text == "twice hello"
        finally:
            hold.unlink()
        assert accepted.result().is_success
        removing.result()
    assert site.ask("twice").text == "twice hello"
    assert wait_for(lambda: [each.name for each in client.status().models].count("twice") == 1)


def test_code_from_outside_the_project_is_not_loaded(site, tmp_path):
    zipfile.ZipFile(puppet(site.folder, "stranger")).extractall(outside := tmp_path / "stranger")
    (site.folder.project.store / "link").symlink_to(outside)
    url = f"{site.server.state.management_url}/models"
    for request in (
        {"params": {"url": str(outside), "initial_workers": 1}},
        {"params": {"url": "model_store/link"}},
        {"json": {"url": str(outside), "initialWorkers": 1}},
        {"params": {"url": "steady.mar", "model_name": "m", "handler": f"{outside}/echo.py"}},
    ):
        assert httpx.post(url, trust_env=False, **request).status_code == 403
    assert not {"stranger", "m"} & set(site.server.client.list_models())


@pytest.mark.parametrize(
    ("headers", "statuses"),
    [
        ({"Host": "rebound.example"}, [403, 403, 403]),
        ({"Host": "127.0.0.1.rebound.example:80"}, [403, 403, 403]),
        ({"Origin": "https://elsewhere.example"}, [403, 403, 403]),
        ({"Origin": "http://127.0.0.1:3000"}, [403, 403, 403]),
        ({"Origin": "null"}, [403, 403, 403]),
        ({"Origin": "https://app.example"}, [200, 403, 403]),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, [200, 200, 200]),
        ({"Host": "[::1]:8080"}, [200, 200, 200]),
        ({"Host": "models.example.:443"}, [200, 200, 200]),
    ],
)
def test_a_web_page_is_refused_and_named_hosts_are_not(site, headers, statuses):
    state = site.server.state
    urls = f"{state.management_url}/models", f"{state.metrics_url}/metrics"
    others = [httpx.get(url, headers=headers, trust_env=False) for url in urls]
    assert [each.status_code for each in (site.ask("steady", headers=headers), *others)] == statuses


def test_errors_start_at_zero_and_a_removed_version_leaves_no_series(site):
    assert register(site, "brief").is_success
    zero = 'servekit_request_seconds_count{model_name="brief",model_version="1.0",status="503",} 0'
    assert zero in site.server.client.metrics()
    site.ask("brief")
    site.server.client.unregister("brief", "1.0")
    wait_for(lambda: 'model_name="brief"' not in site.server.client.metrics())


def test_kserves_first_protocol_lists_the_models(site):
    assert "steady" in site.http.get("/v1/models").json()["models"]
    assert site.http.get("/v1/models/steady").json() == {"name": "steady", "ready": True}
    assert site.http.get("/v1/models/absent").status_code == 404
