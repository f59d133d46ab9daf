"""Ray Serve's model multiplexing. Arguments: the port, the models a replica, and their folders."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import ray
from ray import serve

from servekit.runtime.clock import Clock
from servekit.runtime.cores import available_cores
from servekit.runtime.engines import Placement
from servekit.runtime.loader import assemble, load_networks, read_record
from servekit.runtime.pipeline import Pipeline


def main(port: int, per_replica: int, folders: list[Path]) -> None:
    by_name = {read_record(folder).name: folder for folder in folders}

    @serve.deployment(
        num_replicas=available_cores(),
        max_ongoing_requests=8,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    class Models:
        @serve.multiplexed(max_num_models_per_replica=per_replica)
        async def pipeline(self, name: str) -> Pipeline:
            folder = by_name[name]
            record = read_record(folder)
            return assemble(folder, record, load_networks(folder, record, Placement(threads=1)))

        async def __call__(self, request: Any) -> bytes:
            if request.method == "GET":
                return b"ready"
            pipeline = await self.pipeline(serve.get_multiplexed_model_id())
            (reply,) = pipeline.run([pipeline.read_body(await request.body())], Clock())
            return bytes(reply.body)

    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        SERVEKIT_ENGINE_CACHE=".engine-cache",
        SERVEKIT_SKIP_WARM_UP="1",
    )
    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        object_store_memory=100 * 2**20,
    )
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(Models.bind())  # type: ignore[attr-defined]
    signal.pause()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), list(map(Path, sys.argv[3:])))
