"""Keeps trying the archives that a server could not read, and loads each once it is whole.

This is a process of its own, since `serve --detach` ends, and the JVM has no store's credentials.
"""

import subprocess
import sys
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.polling import wait_until
from servekit.common.project import Project
from servekit.server.archives.downloads import find_archive
from servekit.server.archives.unpacking import unpack
from servekit.server.process import Server
from servekit.server.staging import link_archive
from servekit.server.unserved import write_unserved

_LONGEST_PAUSE = 15


def keep_trying(server: Server) -> None:
    with server.logs.console.open("ab") as console:
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            cwd=server.project.root,
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,
        )


def _retry(server: Server) -> None:
    pause, errors = 1, server.unserved()
    stamps: dict[str, tuple[int, int]] = {}  # a file is read again only once it has changed
    while errors and not wait_until(lambda: not server.is_alive(), pause, interval=0.2):
        pause = min(2 * pause, _LONGEST_PAUSE)
        for source in list(errors):
            try:
                if Path(source).parent == server.project.store and not Path(source).exists():
                    del errors[source]  # its owner has removed it
                    continue
                status = (path := find_archive(server.project, source, print)).stat()
                if stamps.get(source) != (stamp := (status.st_ctime_ns, status.st_size)):
                    stamps[source] = stamp
                    _load(Server.running(server.project), Archive.read(path))
                    del errors[source]
            except (UserError, OSError) as error:
                errors[source] = str(error)
        if server.is_alive():
            write_unserved(server.state.temp, errors)


def _load(server: Server, archive: Archive) -> None:
    if archive.name not in server.state.models:  # else a deploy has brought it
        settings = server.settings()
        folder = unpack(server.project, archive.path, bool(settings.machine().gpus))
        entry = link_archive(archive, folder, server.state.temp)
        server.client.load(entry, settings.workers_for(archive))
        server.record_default(archive, folder)


if __name__ == "__main__":
    _retry(Server.running(Project()))
