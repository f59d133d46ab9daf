"""Archives from folders, a web server and two S3 accounts."""

import hashlib
import sys

import pytest
import s3fs
import yaml

from loadtests.s3_server import s3_server
from servekit.common.errors import UserError
from servekit.server.archives import downloads
from servekit.server.archives.downloads import find_archive
from tests.foreign import foreign
from tests.integration.offline.test_batch import lines_of
from tests.support import free_port, is_listening, plain, program, started, wait_for


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_one_server_loads_from_two_s3_accounts_and_then_without_them(
    folder, zoo, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    colours, echo = zoo.archive("colours"), foreign(folder, "one")
    with (
        s3_server(tmp_path / "a", "a", free_port, program("weed")) as first,
        s3_server(tmp_path / "b", "b", free_port, program("weed")) as second,
    ):
        accounts, stores = {"a": first(), "b": second()}, {}
        variables = {"AWS_SECRET_ACCESS_KEY": "ambient-very-secret"}
        for (name, options), archive in zip(accounts.items(), (colours, echo), strict=True):
            s3fs.S3FileSystem(**options).put_file(str(archive), "models/model.mar")
            variables[f"SECRET_{name}"] = options["secret"]
            options = options | {"secret": f"${{SECRET_{name}}}"}
            stores[name] = {"url": "s3://models", "options": options, "archives": ["model.mar"]}
        stores["a"]["archives"] = [f"model.mar#sha256={sha256(colours)}"]
        folder.write("stores.yaml", yaml.dump(stores))

        refused = folder.serve(expect=1, **variables | {"SECRET_a": variables["SECRET_b"]})
        assert "Can't fetch a:model.mar" in refused.stderr
        assert "very-secret" not in refused.stderr
        assert set(folder.server.state.models) == {"echo"}
        folder.call("stop")
        assert "variable SECRET_a" in folder.serve(expect=1).stderr
        folder.call("stop")
        bucket = s3fs.S3FileSystem(**accounts["b"])
        bucket.pipe({"models/in/a.png": plain("red"), "models/in/deep/b.png": b"no image"})
        folder.call("batch", colours, "b:in", "--out", "out.jsonl", "--workers", 1, **variables)
        assert {name: "result" in line for name, line in lines_of(folder).items()} == {
            "b:in/a.png": True,
            "b:in/deep/b.png": False,
        }
        bucket.pipe("models/in/deep/b.png", plain("blue"))
        done = folder.call("batch", colours, "b:in", "--out=out.jsonl", "--workers=1", **variables)
        assert "1 of 2 inputs were done before" in done.stdout
        assert "result" in lines_of(folder)["b:in/deep/b.png"]
        with folder.serving(**variables) as server:
            assert server.client.predict("colours", plain("red"))["predictions"][0]["index"] == 0
            assert server.client.predict("echo", b"hello") == "one"
            assert len(processes := folder.server_processes()) == 5  # of which 2 are workers
            assert "very-secret" not in str([(p.environ(), p.cmdline()) for p in processes])
            files = [path for path in folder.project.state.rglob("*") if path.is_file()]
            assert not any(b"very-secret" in path.read_bytes() for path in files)

    monkeypatch.setattr(downloads, "_TIMEOUT_WITH_COPY_SECONDS", 0.5)
    done = folder.serve(**variables)
    assert done.stderr.count("Using the copy that was fetched before") == 1  # a's sum is known
    assert set(folder.server.state.models) == {"colours", "echo"}


def test_downloads_are_checked_cached_and_all_or_nothing(folder):
    port, warnings = free_port(), []
    remote = foreign(folder, "one", path="www/echo.mar")
    url = f"http://user:pass-word@127.0.0.1:{port}/echo.mar?signature=sig-nature"

    def fetch(suffix="", may_be_stale=False):
        return find_archive(folder.project, url + suffix, warnings.append, may_be_stale)

    with started([sys.executable, "-m", "http.server", "-b", "127.0.0.1", port], cwd=remote.parent):
        wait_for(lambda: is_listening(port))
        assert fetch().read_bytes() == remote.read_bytes()
        foreign(folder, "two", path="www/echo.mar")  # of the same size
        good = remote.read_bytes()
        assert fetch().read_bytes() == good
        with pytest.raises(UserError, match=f"has the SHA-256 {sha256(remote)}"):
            fetch("#sha256=" + "0" * 64)
        remote.write_bytes(good[:-30])
        with pytest.raises(UserError, match="not a whole model archive"):
            fetch()
        remote.unlink()
        assert fetch(may_be_stale=True).read_bytes() == good
    with pytest.raises(UserError, match="Can't fetch") as down:
        fetch()
    assert fetch(may_be_stale=True).read_bytes() == good
    assert "404" in warnings[0]
    assert not any(word in f"{warnings}{down.value}" for word in ("pass-word", "sig-nature"))
    cache = [path.suffix for path in (folder.project.state / "cache").iterdir()]
    assert [suffix for suffix in cache if suffix != ".lock"] == [".mar"]
