"""Decides whether a network can run on this machine's GPU, and opens it there."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from servekit.runtime.engines import Engine, adapted
from servekit.runtime.engines.checking import PROBE_FILE, Probe, probe_file
from servekit.runtime.engines.fixed_shapes import FixedShapes
from servekit.runtime.engines.halving import Halving, is_out_of_memory
from servekit.runtime.record import ONNX_FILE, GpuOptions, NetworkRecord


class OnGpu(NamedTuple):
    engine: Engine
    description: str
    takes_jpegs: bool


class UnusableGpu(RuntimeError):
    """The installed torch can run nothing on this GPU."""


def _check_torch_runs_on(device: str) -> None:
    """torch counts a GPU that it has no kernels for, or whose driver is too old, as available."""
    import torch

    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UnusableGpu(
            f"torch {torch.__version__} can't use {device} ({cause}). Update the driver, or "
            "install a build of torch for this GPU"
        ) from None


def why_not_on_gpu(record: NetworkRecord, gpu: int | None) -> str | None:
    if gpu is None:
        return "this process has no GPU"
    if record.reference.engine == "torch":
        return None
    if not record.has_onnx:
        return "the archive has no ONNX copy of it"
    try:
        import onnxruntime

        from servekit.runtime.engines.onnx_engine import CUDA_PROVIDER

        if CUDA_PROVIDER in onnxruntime.get_available_providers():
            return None
    except ImportError:
        pass
    return "ONNX weights need the package onnxruntime-gpu for that"


def open_on_gpu(
    folder: Path, record: NetworkRecord, options: GpuOptions, threads: int, gpu: int
) -> OnGpu:
    # An archive from before ONNX copies may have no probe.
    probe = Probe.read(folder) if (folder / PROBE_FILE).exists() else None
    if record.reference.engine == "torch":
        from servekit.runtime.engines.cuda_engine import CudaEngine

        _check_torch_runs_on(f"cuda:{gpu}")
        cuda = CudaEngine(folder / record.reference.file, record, threads, f"cuda:{gpu}")
        example = probe.inputs if probe else []
        if size := record.fixed_batch:
            example = [batch.take(range(size), axis=0, mode="wrap") for batch in example]
        features = cuda.speed_up(options, example) if example else []
        engine, takes_jpegs = adapted(cuda, record), cuda.takes_jpegs
        description = ", ".join([f"torch fp32 on cuda:{gpu}", *features])
    else:
        from servekit.runtime.engines.onnx_engine import OnnxEngine

        opener, takes_jpegs = partial(OnnxEngine, folder / ONNX_FILE, threads, gpu), False
        engine = FixedShapes(opener) if record.varying_shapes else adapted(opener(), record)
        description = f"onnxruntime fp32 on cuda:{gpu}"
        # A GPU may compute in TF32. An older archive's only probe may hold int8's answer.
        precision = "int8" if record.tuned.precision == "int8" else "half"
        if (folder / (file := probe_file(record, record.reference))).exists():
            probe, precision = Probe.read(folder, file), "half"
        if not (probe and probe.is_answered_by(engine, precision, record.has_boxes)):
            raise RuntimeError("ONNX Runtime does not give the answer that the build got")
    can_split = record.may_merge_calls and probe and probe.has_independent_rows(engine)
    return OnGpu(Halving(engine) if can_split else engine, description, takes_jpegs)
