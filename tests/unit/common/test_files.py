"""Reading and writing files, locks and temporary folders."""

import subprocess
import sys
from pathlib import Path

import pytest

from servekit.common.errors import UserError
from servekit.common.files import DiskFull, read_text, writing
from servekit.common.locks import locked
from servekit.common.scratch import remove_abandoned, scratch
from tests.support import wait_for


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_every_usual_encoding_and_line_ending_reads(folder, mark, encoding, ending):
    for text in ("", "a", "café\n猫\n"):
        data = (mark + text.replace("\n", ending)).encode(encoding)
        assert read_text(folder.write("labels.txt", data)) == text


def test_an_unreadable_file_is_named_with_the_fix(folder):
    with pytest.raises(UserError, match=r"labels\.txt, line 2: .* Save the file as UTF-8"):
        read_text(folder.write("labels.txt", "tea\ncafé\n".encode("latin-1")))
    with pytest.raises(UserError, match=r"gone\.txt: No such file"):
        read_text(folder.root / "gone.txt")


def test_a_lock_keeps_its_file_and_is_not_inherited(folder):
    path = folder.write("results.jsonl", "results")
    with locked(path):
        with pytest.raises(UserError, match="Busy"), locked(path, "Busy"):
            pass
        command = [sys.executable, "-c", "import sys; print(flush=True); sys.stdin.read()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = subprocess.Popen(command, close_fds=False, **pipes)
        child.stdout.readline()  # Popen may return before exec has closed the parent's files
    with child, locked(path, "The child holds the lock"):
        assert child.poll() is None
    assert path.read_text() == "results"


def test_a_full_disk_is_named_with_its_file():
    full = Path("/dev/full")
    with pytest.raises(DiskFull, match="full, so /dev/full can't"), writing(full):
        full.write_text("text")


def test_a_scratch_folder_and_its_processes_go_after_kill_9(tmp_path):
    program = """
import subprocess, sys, time
from pathlib import Path
from servekit.common.scratch import scratch
with scratch(Path(sys.argv[1]), "work-") as (_, group):
    subprocess.Popen(["sleep", "60"], process_group=group)
    print(flush=True)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert any(tmp_path.glob("work-*"))
        job.kill()
        job.communicate(timeout=30)  # ends when `sleep` lets go of the pipe
    wait_for(lambda: not any(tmp_path.iterdir()))


def test_only_abandoned_scratch_folders_are_removed(tmp_path):
    with scratch(tmp_path, "work-") as (in_use, _):
        (tmp_path / "work-abandoned").mkdir()
        remove_abandoned(tmp_path, "work-")
        assert list(tmp_path.iterdir()) == [in_use]
