"""A pool's process: pool_worker SOCKET FOLDER WORKERS GPU."""

import shutil
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from servekit.offline.answering import Answer, answer_items
from servekit.runtime.allocator import keep_freed_memory
from servekit.runtime.errors import EngineUnavailable
from servekit.runtime.loader import assemble, networks_for_worker, read_record, threads_for
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.record import EXAMPLE_FILE


def load(folder: Path, workers: int, gpu: int | None) -> Pipeline:
    record = read_record(folder)
    torch.set_num_threads(threads_for(record, workers))
    networks = networks_for_worker(folder, record, workers, gpu, record.response_timeout)
    pipeline = assemble(folder, record, networks)
    keep_freed_memory()
    pipeline.warm_up((folder / EXAMPLE_FILE).read_bytes())
    return pipeline


def main(socket: str, folder: str, workers: str, gpu: str) -> None:
    parent = Connection(int(socket))
    try:
        try:
            pipeline = load(Path(folder), int(workers), int(gpu) if gpu else None)
        except Exception:
            parent.send(traceback.format_exc())
            return
        parent.send(None)
        while True:
            replies = answer_items(pipeline, parent.recv())
            if any(isinstance(reply.error, EngineUnavailable) for reply in replies):
                return  # a crash like any other, whose batch the parent tries again
            parent.send([Answer(reply.body, reply.error is not None) for reply in replies])
    except (EOFError, OSError):  # the parent was killed, and could not clear up
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
