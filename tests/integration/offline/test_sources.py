"""Messages that name their files, in a folder, on a web server and in S3."""

import json
import os
from urllib.parse import quote

import pytest
import s3fs
import yaml

from loadtests.kafka_cluster import KafkaCluster
from loadtests.s3_server import s3_server
from servekit.common.errors import UserError
from servekit.offline.batch.source import Unreadable
from servekit.offline.stream.interfaces import Unavailable
from servekit.offline.stream.sources import Sources
from servekit.runtime.errors import BadRequest, TooLarge
from tests.clips import colours, video
from tests.integration.offline.test_kafka import Topics
from tests.integration.offline.test_stream import consuming, outputs
from tests.support import free_port, plain, program, wait_for

ODD_NAME = "in/a b#?%2e*[1]::${HOME}.png"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3") / "a", "a", free_port, program("weed")) as ready:
        yield ready()


def sources_of(folder, **stores):
    folder.write("stores.yaml", yaml.dump(stores | {"private": {"url": "."}}))
    return Sources(folder.project, list(stores))


@pytest.fixture(params=["folder", "web", "s3"])
def sources(request, folder, web):
    files = {"photos/a.png": b"12345", f"photos/{ODD_NAME}": b"odd", "secret": b"secret"}
    if request.param == "s3":
        options = request.getfixturevalue("s3")
        s3fs.S3FileSystem(**options).pipe({f"models/{name}": e for name, e in files.items()})
        return sources_of(folder, up={"url": "s3://models/photos", "options": options})
    for name, content in files.items():
        folder.write(name, content)
        web.files[f"/{quote(name)}?key=1"] = content
    return sources_of(
        folder, up={"url": f"{web.url}/photos?key=1" if request.param == "web" else "photos"}
    )


def test_a_name_reads_its_file_within_the_limit_and_nothing_outside_its_store(sources):
    assert [sources.read(f"up:{e}".encode(), 5) for e in ("a.png", "/a.png", ODD_NAME)] == [
        b"12345",
        b"12345",
        b"odd",
    ]
    with pytest.raises(TooLarge, match=r"limits\.request_mib"):
        sources.read(b"up:a.png", 4)
    outside = [
        "up:../secret",
        "up:in/../../secret",
        "up:..\\secret",
        "up://secret",
        "up:",
        "up:a\0",
    ]
    for name in [*outside, "private:secret", "secret", "file:///secret", "up:" + "a" * 2000]:
        with pytest.raises(BadRequest):
            sources.read(name.encode(), 9)
    for name in (b"up:missing.png", b"up:%2e%2e/secret", b"up:*.png", b"up:\xff"):
        with pytest.raises(Unreadable):
            sources.read(name, 9)


def test_no_link_leads_out_of_a_folder_and_a_missing_mount_is_retried(folder):
    secret, own = folder.write("secret", "secret"), folder.write("photos/a.png", "own")
    for name, target in {"file": secret, "folder": folder.root, "inner": own}.items():
        (own.parent / name).symlink_to(target)
    os.mkfifo(own.parent / "pipe")
    sources = sources_of(folder, up={"url": "photos"})
    assert sources.read(b"up:inner", 9) == b"own"
    for name in (b"up:file", b"up:folder/secret", b"up:pipe", b"up:a.png/b"):
        with pytest.raises(Unreadable):
            sources.read(name, 9)
    own.parent.rename(folder.root / "unmounted")
    with pytest.raises(Unavailable):
        sources.read(b"up:a.png", 9)
    with pytest.raises(UserError, match="no store 'upp'"):
        Sources(folder.project, ["upp"])


def test_a_redirect_is_not_followed_and_an_outage_shows_no_secret(folder, web, s3):
    web.files = {"/a?key=hunter2": b"a", "/elsewhere": b"secret"}
    web.statuses = {"/a?key=hunter2": [503, 302]}
    expired = {"url": "s3://models", "options": s3 | {"secret": "hunter2"}}
    sources = sources_of(folder, web={"url": f"{web.url}?key=hunter2"}, expired=expired)
    with pytest.raises(Unreadable, match="no redirect"):
        sources.read(b"web:a", 9)
    for name in (b"web:a", b"expired:a"):
        with pytest.raises(Unavailable) as raised:
            sources.read(name, 9)
        assert "hunter2" not in str(raised.value)
    assert sources.read(b"web:a", 9) == b"a"


def test_a_consumer_waits_for_a_store_that_is_down(fragile, broker, web):
    web.files, web.statuses = {"/a.png": plain("red")}, {"/a.png": [503] * 3}
    sources_of(fragile, up={"url": web.url})
    broker.add("in", [{"id": name, "source": f"up:{name}.png"} for name in "ab"])
    with consuming(fragile, "fragile", broker, "--in-process", "--sources", "up"):
        wait_for(lambda: broker.client.xlen("out") == 2)
    answers = outputs(broker)
    assert (answers["a"]["result"], answers["b"]["error"]["type"]) == ({"red": 255}, "Unreadable")


def test_a_pipeline_judges_a_video_in_s3_through_kafka(folder, s3):
    folder.define_colours()
    steps = "steps: {colour: {model: colours}}\nflags: {blue: {step: colour, label: blue}}"
    folder.write("models/verdict.yaml", f"handler: pipeline\n{steps}")
    folder.build("verdict")
    clip = video(folder.root / "a.mp4", colours(("red", 30), ("blue", 1), ("red", 9)))
    s3fs.S3FileSystem(**s3).pipe({"models/a.mp4": clip, "models/red.png": plain("red")})
    sources_of(folder, up={"url": "s3://models", "options": s3})
    with KafkaCluster(os.environ.get("SERVEKIT_TEST_KAFKA")) as cluster, folder.serving("verdict"):
        topics = Topics(cluster)
        topics.add(
            [*(json.dumps({"source": f"up:{e}"}).encode() for e in ("a.mp4", "red.png")), clip]
        )
        with topics.consuming(folder, "verdict", "--sources", "up"):
            results = topics.reach(3)
    assert [results[n]["result"]["flags"] for n in range(3)] == [["blue"], [], ["blue"]]
