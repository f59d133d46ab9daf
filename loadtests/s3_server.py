"""A real S3 server (SeaweedFS) on loopback, which accepts only one account's keys."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import s3fs

from servekit.runtime.types import Json


@contextmanager
def s3_server(
    folder: Path, account: str, free_port: Callable[[], int], program: str = "weed"
) -> Iterator[Callable[[], Json]]:
    """Start the server. Gives a function that waits for it and returns the options for s3fs.
    `free_port` gives a port whose next one is free too."""
    folder.mkdir()
    keys = {"accessKey": f"{account}-key-id", "secretKey": f"{account}-very-secret"}
    identity = {"name": account, "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    command = [program, "server", "-s3", "-s3.config=s3.json", "-dir=.", "-ip=127.0.0.1"]
    command += ["-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=64", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.raftHashicorp", "-master.electionTimeout=1s"]
    for part, port in ports.items():
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={port + 1}"]
    options = {"key": keys["accessKey"], "secret": keys["secretKey"]}
    options["endpoint_url"] = f"http://127.0.0.1:{ports['s3']}"

    def ready() -> Json:
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3"])):
                system = s3fs.S3FileSystem(**options, skip_instance_cache=True)
                system.makedirs("models", exist_ok=True)
                system.pipe("models/probe", b"up")
                return options
            time.sleep(0.1)
        raise RuntimeError((folder / "log").read_text())

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            yield ready
        finally:
            process.kill()
