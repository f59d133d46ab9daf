"""Loads an unpacked archive as a pipeline, in a TorchServe worker or in any other process."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from servekit.runtime.cores import available_cores
from servekit.runtime.engines import Placement
from servekit.runtime.engines.gpu import why_not_on_gpu
from servekit.runtime.engines.network import Network, load_network
from servekit.runtime.engines.shared_layers import load_sharing
from servekit.runtime.handlers.importing import import_handler
from servekit.runtime.pipeline import Pipeline
from servekit.runtime.record import NETWORKS_DIR, RECORD_FILE, Record, parse_record
from servekit.runtime.shared.client import EngineClient, SharedEngine
from servekit.runtime.sizing import shares_engine, thread_count


def read_record(folder: Path) -> Record:
    return parse_record((folder / RECORD_FILE).read_bytes())


def threads_for(record: Record, workers: int) -> int:
    return thread_count(record, workers, available_cores())


def load_networks(folder: Path, record: Record, placement: Placement) -> dict[str, Network]:
    """Load the archive's networks into this process."""
    is_on_cpu = record.device == "cpu" or (record.device == "auto" and placement.gpu is None)
    sharing = load_sharing(folder, record, placement) if is_on_cpu else {}
    return {
        name: sharing.get(name)
        or load_network(folder / NETWORKS_DIR / name, each, record.device, record.gpu, placement)
        for name, each in record.networks.items()
    }


def networks_for_worker(
    folder: Path, record: Record, workers: int, gpu: int | None, timeout: float
) -> dict[str, Network]:
    """Load a worker's own networks, or connect to the engine shared by its device's workers."""
    threads = threads_for(record, workers)
    gpu = None if record.device == "cpu" else gpu
    is_on_gpu = any(why_not_on_gpu(each, gpu) is None for each in record.networks.values())
    if not (shares_engine(record, is_on_gpu) and record.networks):
        return load_networks(folder, record, Placement(threads=threads, gpu=gpu))

    streams = max(1, min(workers, available_cores() // threads))
    client = EngineClient(folder, Placement(threads=threads, streams=streams, gpu=gpu), timeout)
    return {
        name: Network(
            name,
            partial(SharedEngine, client, name),
            record.networks[name],
            f"{hosted.description}, shared",
            cpu_variant=hosted.cpu_variant,
            is_shared=True,
            takes_jpegs=hosted.takes_jpegs,
        )
        for name, hosted in client.networks.items()
    }


def assemble(folder: Path, record: Record, networks: Mapping[str, Network]) -> Pipeline:
    handler = import_handler(folder)(folder, record, networks)
    handler.setup()
    return Pipeline(handler, record)
