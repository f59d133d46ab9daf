"""Design 3: a FastAPI process on each port decodes, and feeds one model process by a queue."""

from multiprocessing.queues import Queue
from typing import Any

from loadtests.study.servers.config import config
from loadtests.study.servers.front import SPAWN, Outcome, Waiting, decode, serve
from loadtests.study.servers.model import Classifier


def run_front(port: int, batches: "Queue[Any]", replies: "Queue[Any]") -> None:
    waiting = Waiting(replies.get)

    async def classify(files: list[bytes]) -> Outcome:
        if isinstance(batch := decode(files), str):
            return batch
        number, reply = waiting.add()
        batches.put((port, number, batch))
        return await reply

    serve(classify, port)


def main() -> None:
    batches, replies = SPAWN.Queue(), {port: SPAWN.Queue() for port in config().ports}
    for port, own in replies.items():
        SPAWN.Process(target=run_front, args=(port, batches, own), daemon=True).start()
    classifier = Classifier()
    while True:
        port, number, batch = batches.get()
        replies[port].put((number, classifier(batch)))


if __name__ == "__main__":
    main()
