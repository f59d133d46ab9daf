"""Starts a worker for each connection. The front starts this process, and again if it dies.

The front sends a line of JSON that describes the worker, and names a socket for what the worker
prints. On the connection it gets one line with the worker's process id, and one on how it ended.
A worker is a fork of this process. If its request names a group, it is a thread in one of that
group's shared processes.
"""

import json
import os
import selectors
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from servekit.forkserver.forked_worker import WarmParent
from servekit.forkserver.shared_process import MESSAGE_BYTES
from servekit.runtime.cores import available_cores
from servekit.runtime.types import Json

_BEAT_SECONDS = 1
_MOST_WORKERS_A_PROCESS = 32  # a crash ends them all


@dataclass
class _Child:
    group: str | None
    control: socket.socket | None  # takes a shared process's new workers, and tells of their ends
    links: dict[str, socket.socket] = field(default_factory=dict)  # by each worker's address


class ForkServer:
    def __init__(self, address: Path, metrics_config: str) -> None:
        address.unlink(missing_ok=True)
        self._heartbeat = Path(f"{address}.beat")
        self._listener = socket.create_server(
            str(address), family=socket.AF_UNIX, backlog=socket.SOMAXCONN
        )
        self._parent = WarmParent(metrics_config)  # meanwhile, the front waits in the backlog
        self._cores = available_cores()
        self._children: dict[int, _Child] = {}
        self._deaths, self._notifier = socket.socketpair()
        self._notifier.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._notifier.fileno(), warn_on_full_buffer=False)
        self._selector = selectors.PollSelector()
        for source in (sys.stdin, self._listener, self._deaths):
            self._selector.register(source, selectors.EVENT_READ)

    def serve(self) -> None:
        while True:
            ready = {key.fileobj: key.data for key, _ in self._selector.select(_BEAT_SECONDS)}
            with suppress(OSError):  # the front replaces a fork server that stops touching this
                self._heartbeat.touch()
            if sys.stdin in ready:  # the JVM has ended, and the workers will end with this process
                return
            for child in filter(None, ready.values()):
                self._report_ended_thread(child)
            if self._deaths in ready:
                self._deaths.recv(4096)
                self._report_ended_processes()
            if self._listener in ready:
                self._start_worker(self._listener.accept()[0])

    def _start_worker(self, link: socket.socket) -> None:
        with link.makefile("rb") as lines:
            if not (line := lines.readline()):  # the JVM has ended
                return
        request = json.loads(line)
        pid = self._process_with_room(request["group"]) or self._fork(request, link)
        child = self._children[pid]
        child.links[request["address"]] = link
        if child.control:
            with suppress(OSError):  # it has died, which is about to be reported
                child.control.send(json.dumps(request | {"environment": None}).encode())
        _report(link, pid=pid)

    def _process_with_room(self, group: str) -> int | None:
        """A group gets a process for each core first, since a process's threads share one GIL."""
        counts = {
            pid: len(child.links)
            for pid, child in self._children.items()
            if child.control and child.group == group
        }
        if len(counts) < self._cores or min(counts.values()) >= _MOST_WORKERS_A_PROCESS:
            return None
        return min(counts, key=counts.__getitem__)

    def _fork(self, request: Json, link: socket.socket) -> int:
        own_pid, ours, theirs = os.getpid(), None, None
        if request["group"]:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if pid := os.fork():
            self._children[pid] = _Child(request["group"], ours)
            if ours and theirs:
                theirs.close()
                self._selector.register(ours, selectors.EVENT_READ, self._children[pid])
            return pid
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            inherited = [self._listener, self._deaths, self._notifier, link, ours]
            for child in self._children.values():
                inherited += [child.control, *child.links.values()]
            for each in filter(None, inherited):
                each.close()
            self._parent.become_worker(request, own_pid, theirs)
        finally:
            os._exit(1)

    def _report_ended_thread(self, child: _Child) -> None:
        assert child.control
        address = ""
        with suppress(OSError):  # the process has died
            address = child.control.recv(MESSAGE_BYTES).decode()
        if address:
            with child.links.pop(address) as link:
                _report(link, end="its thread ended", isSignalled=False)
        if not (address and child.links):
            self._close_control(child)  # at which the process exits

    def _report_ended_processes(self) -> None:
        while self._children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1])
            how = f"it exited with status {status}"
            if status < 0:
                how = f"it was ended by signal {-status}, {signal.strsignal(-status)}"
            self._close_control(child := self._children.pop(ended[0]))
            for link in child.links.values():
                with link:
                    _report(link, end=how, isSignalled=status < 0)

    def _close_control(self, child: _Child) -> None:
        if child.control:
            self._selector.unregister(child.control)
            child.control.close()
            child.control = None


def _report(link: socket.socket, **fields: object) -> None:
    with suppress(OSError):  # the JVM has ended
        link.sendall(json.dumps(fields).encode() + b"\n")


if __name__ == "__main__":
    ForkServer(Path(sys.argv[1]), sys.argv[2]).serve()
    os._exit(0)
