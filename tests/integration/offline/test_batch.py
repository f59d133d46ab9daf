"""servekit batch."""

import json
import os
import signal
import socket

import psutil
import pytest

from servekit.common.samples import sample
from tests.support import plain, running, wait_for


def lines_of(folder, name="out.jsonl"):
    lines = [json.loads(line) for line in (folder.root / name).read_text().splitlines()]
    by_source = {line["source"]: line for line in lines}
    assert len(by_source) == len(lines)
    return by_source


def test_it_resumes_after_ctrl_c_and_kill_and_survives_bad_files(folder, zoo, fragile_archive):
    # An image with a red of 4 is slow, and the one with 250 ends its process.
    reds = [4 if n % 8 == 0 else 10 + n for n in range(96)]
    expected = {f"in/{n:02}.png": red for n, red in enumerate(reds)}
    for name, red in (expected | {"in/z-crash.png": 250, "in/z-mate.png": 200}).items():
        folder.write(name, plain((red, 0, 0)))
    folder.write("in/z-text.JPG", "text")
    folder.write("in/notes.txt", "")
    command, out = ["batch", fragile_archive, "in", "--out", "out.jsonl"], "out.jsonl"

    (temp := folder.root / "temp").mkdir()

    def count():
        return (path := folder.root / out).exists() and path.read_bytes().count(b"\n")

    for ending in (signal.SIGINT, signal.SIGKILL):
        before = count()
        with folder.start(*command, "--workers", 1, TMPDIR=str(temp)) as batch:
            wait_for(lambda before=before: count() > before)
            workers = psutil.Process(batch.pid).children()
            batch.send_signal(ending)
            assert batch.wait(60) != 0
        wait_for(lambda workers=workers: not running(workers))
        assert not any(temp.glob("servekit-*"))
    assert 0 < count() < len(expected)
    with (folder.root / out).open("ab") as file:
        file.write(b'{"source":"in/95.png","resu')

    printed = folder.call(*command).stdout
    assert "97 results, 2 errors" in printed
    assert "PDF extension: 1" in printed
    lines = lines_of(folder)
    assert lines.pop("in/z-crash.png")["error"]["type"] == "ModelCrashed"
    assert lines.pop("in/notes.txt")["error"]["type"] == "Skipped"
    assert lines.pop("in/z-text.JPG")["error"]["code"] == 415
    answers = {name: line["result"]["red"] for name, line in lines.items()}
    assert answers == expected | {"in/z-mate.png": 200}

    whole = (folder.root / out).read_bytes()
    folder.call(*command[:2], folder.root / "in", *command[3:])
    other = folder.call("batch", zoo.archive("colours"), *command[2:], expect=1)
    assert "holds results of fragile" in other.stderr
    assert (folder.root / out).read_bytes() == whole


@pytest.fixture
def down():
    """An address that this test holds, and that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_a_dead_link_is_a_line_and_a_store_that_is_down_is_left_for_the_next_run(built, down):
    built.write("samples/cat.jpg", sample("cat.jpg"))
    options = {"endpoint_url": f"http://{down}", "anon": True}
    options["config_kwargs"] = {"retries": {"max_attempts": 0}}
    built.write("stores.yaml", json.dumps({"down": {"url": "s3://bucket", "options": options}}))
    links = [f"http://me:pass-word@{down}/image?id={number}" for number in (1, 2)]
    built.write("list.txt", "\n".join([*links, "down:a.jpg", "samples/cat.jpg"]))
    done = built.call(
        "batch", "colours", "list.txt", "--out", "out.jsonl", "--workers", 1, expect=1
    )
    assert "Can't read down:a.jpg" in done.stderr
    lines = lines_of(built)
    assert "result" in lines.pop("samples/cat.jpg")
    assert [line["error"]["type"] for line in lines.values()] == ["Unreadable"] * 2
    assert "pass-word" not in str(lines)


def test_a_busy_web_server_is_retried_and_a_signed_url_arrives_as_written(built, web):
    web.statuses = {"/once.png": [429], "/always.png": [503] * 4}
    signed = "/a%20b.png?Key=a%2Fb%3D&Signature=x%2By~%7E"
    web.files = dict.fromkeys([*web.statuses, signed], plain("red"))
    built.write("list.txt", "\n".join(web.url + path for path in web.files))
    command = "batch", "colours", "list.txt", "--out", "out.jsonl", "--workers", 1
    assert "always.png" in built.call(*command, expect=1).stderr
    assert ["result" in line for line in lines_of(built).values()] == [True] * 2
    built.call(*command)
    assert ["result" in line for line in lines_of(built).values()] == [True] * 3


def test_a_named_pipe_is_an_error_line(built):
    built.write("in/red.png", plain("red"))
    os.mkfifo(built.root / "in/pipe.png")
    built.call("batch", "colours", "in/red.png", "in/pipe.png", "--out", "out.jsonl")
    assert "a pipe" in lines_of(built)["in/pipe.png"]["error"]["message"]


def test_a_wrong_option_or_shard_is_one_error(built):
    built.write("samples/red.png", plain("red"))
    command = "batch", "colours", "samples", "--out", "out.jsonl", "--workers", 1
    assert "Did you mean 'top_k'" in built.call(*command, "-o", "topk=1", expect=1).stderr
    assert "0/4" in built.call(*command, "--shard", "4/4", expect=2).stderr


def labels_in(folder):
    lines = lines_of(folder).items()
    return {name: line["result"]["predictions"][0]["label"] for name, line in lines}


@pytest.mark.parametrize("has_stamps", [True, False])
def test_an_edited_input_is_done_again(built, has_stamps):
    command = "batch", "colours", "in", "--out", "out.jsonl", "--workers", 1
    for name in ("a", "b"):
        built.write(f"in/{name}.bmp", plain("red", file_format="BMP"))
    built.call(*command)
    if not has_stamps:
        (built.root / "out.jsonl.inputs").unlink()
    for colour in ("blue", "green"):  # of the same size
        built.write("in/b.bmp", plain(colour, file_format="BMP"))
        assert "1 of 2 inputs were done before" in built.call(*command).stdout
        assert labels_in(built) == {"in/a.bmp": "red", "in/b.bmp": colour}


def test_the_same_command_in_another_folder_has_other_inputs(built):
    command = "batch", built.archive("colours"), "in", "--out", built.root / "out.jsonl"
    for month, colour in [("jan", "red"), ("feb", "blue")] * 2:
        if not (built.root / month).exists():
            built.write(f"{month}/in/a.png", plain(colour))
        done = type(built)(built.root / month).call(*command, "--workers", 1)
    assert "1 of 1 inputs were done before" in done.stdout
    assert labels_in(built) == {"in/a.png": "red", str(built.root / "feb/in/a.png"): "blue"}


def test_a_changed_file_on_a_server_is_done_again(built, web):
    command = "batch", "colours", f"{web.url}/a.bmp", "--out", "out.jsonl", "--workers", 1
    for day, colour in enumerate(["red", "blue"], 1):
        web.files["/a.bmp"] = plain(colour, file_format="BMP")
        web.modified = f"Mon, 0{day} Jan 2024 00:00:00 GMT"
        built.call(*command)
        assert list(labels_in(built).values()) == [colour]
    assert "were done before" in built.call(*command).stdout


def test_a_skipped_file_has_one_line_and_is_no_failure(built):
    built.write("in/red.png", plain("red"))
    built.write("in/blue.dat", plain("blue"))
    command = "batch", "colours", "in", "--out", "in/out.jsonl", "--workers", 1, "--fail-on-error"
    for _ in range(2):
        built.call(*command)
        assert lines_of(built, "in/out.jsonl").keys() == {"in/red.png", "in/blue.dat"}
    built.call(*command, "in/blue.dat")
    assert "result" in lines_of(built, "in/out.jsonl")["in/blue.dat"]
