"""The schema of servekit.json, in which an archive describes itself. See docs/models.md."""

import json
from typing import Any, Literal

from pydantic import BaseModel, Field

from servekit.runtime.steps.spec import Condition, Step

FORMAT = 5  # of the archives that the build writes. This runtime also reads the earlier ones.
RECORD_FILE = "servekit.json"
ENTRY_FILE = "servekit_entry.py"  # the module that TorchServe loads
HANDLER_DIR = "handler"
FILES_DIR = "files"
NETWORKS_DIR = "networks"
MEMBERS_DIR = "members"
PIXELS = "pixels"
EXAMPLE_FILE = "example"
LABELS_FILE = "labels.txt"
ACTIVATION_FILE = "{}.activation.txt"  # named for its network, as Handler.file goes by name
DETECTION_FILE = "{}.detection.json"
ONNX_FILE = "fp32.onnx"
ONNX_WEIGHTS_FILE = "fp32.onnx.data"
DEFAULTS_FILE = "defaults.npz"

Device = Literal["auto", "cpu", "cuda"]
Priority = Literal["high", "normal", "low"]
Sleep = Literal["auto", "never"]
Precision = Literal["fp32", "bf16", "int8"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Crop = Literal["center", "squash", "border"]
Channels = Literal["rgb", "bgr", "grey"]
Rounding = Literal["torchvision", "transformers"]
Activation = Literal["softmax", "sigmoid", "none"]

LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in Pillow's grey


class Limits(BaseModel):
    """The limits on one request to a model."""

    request_mib: float = Field(default=32, gt=0)
    megapixels: float = Field(default=120, gt=0)
    images: int = Field(default=64, gt=0)
    pages: int = Field(default=50, gt=0)
    crops: int = Field(default=100, gt=0)  # for one step of a pipeline, in one image
    frames: int = Field(default=2000, gt=0)  # of one clip, that the model reads
    seconds: float = Field(default=600, gt=0)  # of one clip


class GpuOptions(BaseModel):
    half: bool = False
    graphs: bool = False
    decode: bool = False


class Hardware(BaseModel):
    """The facts about a machine that decide a model's best settings on it."""

    cpu: str
    cores: int
    gpus: list[str] = []

    def __str__(self) -> str:
        cores = "1 core" if self.cores == 1 else f"{self.cores} cores"
        return " and ".join([f"{cores} of {self.cpu}", *self.gpus])


class Preprocess(BaseModel):
    """How images were resized and normalised when a network was trained."""

    height: int
    width: int
    # The size before the centre crop: the shorter side, or a box of (height, width).
    resize: int | tuple[int, int] | Literal["stretch"]
    interpolation: Interpolation
    mean: tuple[float, float, float]  # of RGB values from 0 to 1
    std: tuple[float, float, float]
    crop: Crop = "center"  # whether the image covers a box, is stretched to it or fits inside it
    # Libraries round a crop's offset and the choice of a nearest pixel in different ways. None
    # rounds the offset as torchvision does, and is for recipes that pick no nearest pixels.
    rounding: Rounding | None = None
    channels: Channels = "rgb"  # what the original graph takes

    @property
    def depth(self) -> int:
        return 1 if self.channels == "grey" else 3

    def in_graph_order(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the mean and std of each channel, in the original graph's channel order."""
        if self.channels == "bgr":
            return self.mean[::-1], self.std[::-1]
        return self.mean[: self.depth], self.std[: self.depth]

    @property
    def fitting(self) -> str:
        """Equal for recipes that give the same pixels. The graph itself normalises them."""
        return self.model_dump_json(exclude={"std"} if self.crop == "border" else {"mean", "std"})

    @property
    def picks_pixels(self) -> bool:
        """Whether resizing must pick the same pixels as a library's nearest-neighbour mode."""
        return self.interpolation == "nearest" and self.rounding is not None


class Variant(BaseModel, frozen=True):
    """An engine and a precision in which a network can run on a CPU."""

    engine: Literal["torch", "openvino"]
    precision: Precision

    @property
    def file(self) -> str:
        return self.files[0]

    @property
    def files(self) -> list[str]:
        """Every file that may hold a part of this variant."""
        suffixes = ("pt2", "pt") if self.engine == "torch" else ("xml", "bin")
        stem = "fp32" if self.precision == "bf16" else self.precision  # rounded as it is loaded
        return [f"{stem}.{suffix}" for suffix in suffixes]

    def __str__(self) -> str:
        return f"{self.engine} {self.precision}"


class TensorSpec(BaseModel):
    name: str
    datatype: str
    shape: list[int]  # -1 is any length
    optional: bool = False
    own_name: str = ""  # the name in the graph, as `name` may be positional
    axes: dict[int, str] = {}  # names by index; axes with one name are equally long
    ranges: dict[int, tuple[int, int | None]] = {}  # minimum and maximum length, by axis
    batched: bool = False  # whether requests may be joined along its first axis

    def __str__(self) -> str:
        return f"{self.name} {self.datatype} {self.shape}"


def describe_specs(specs: list[TensorSpec]) -> str:
    return ", ".join(f"{spec} (optional)" if spec.optional else str(spec) for spec in specs)


class Signature(BaseModel):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def public(self) -> dict[str, Any]:
        """Return the signature in the form of the v2 protocol's model metadata."""
        keys = {"name", "datatype", "shape"}
        return {
            "inputs": [each.model_dump(include=keys | {"optional"}) for each in self.inputs],
            "outputs": [each.model_dump(include=keys) for each in self.outputs],
        }


class NetworkRecord(BaseModel):
    weights: str
    revision: str | None = None
    sha256: str | None = None
    test_copy: str | None = None  # the source of weights that only stand in for the real ones
    preprocess: Preprocess | None = None
    activation: Activation | None = None  # applied to the scores, by the graph or by the handler
    channels_last: bool = False  # whether the original graph takes NHWC
    any_size: bool = False  # whether the graph also takes other sizes than its recipe's
    fixed_batch: int | None = None  # set when the graph takes only one batch size
    reference: Variant
    tuned: Variant  # the variant that runs on a CPU
    fallbacks: list[Variant] = []  # tried in turn where that one can't run, before the reference
    varying_shapes: bool = False  # the handler sends many sizes of image, and batches of any size
    has_onnx: bool = False  # a copy for ONNX Runtime, on a GPU
    signature: Signature | None = None  # of a TensorHandler's network
    checks_indexes: bool = False  # the graph's last output counts the indexes that are out of range
    has_boxes: bool = False  # a detector may sort its rows by score, which rounding reorders
    scripted: bool = False  # TorchScript, in place of an exported program
    measured: dict[str, Any] = {}
    notes: list[str] = []

    @property
    def variants(self) -> list[Variant]:
        """The variants that the archive holds, in the order of preference."""
        return list(dict.fromkeys([self.tuned, *self.fallbacks, self.reference]))

    @property
    def may_merge_calls(self) -> bool:
        return self.signature is None or all(each.batched for each in self.signature.inputs)


class Segment(BaseModel):
    """A part of one or more networks. Its tensors are named by their digests, or PIXELS."""

    inputs: list[str]
    outputs: list[str]


class SharedLayers(BaseModel):
    """Networks that begin alike, cut into segments so that each common part runs once."""

    variant: Variant
    segments: dict[str, Segment]  # by the stem of each one's graph
    ends: dict[str, str]  # by network, the segment that gives its outputs


class Record(BaseModel):
    format: int = 1
    name: str
    version: str
    fingerprint: str  # a digest of all the build's inputs
    networks_fingerprint: str  # a digest of the networks' inputs only
    handler: str
    task: str | None = None  # the kind of result, where the handler declares it
    options: dict[str, Any]
    limits: Limits
    device: Device
    workers: int | Literal["auto"]
    threads: int | Literal["auto"]
    shared_engine: bool | Literal["auto"] = False  # an archive without this key can't share
    priority: Priority = "normal"
    sleep: Sleep = "auto"
    gpu: GpuOptions = GpuOptions()
    batch_size: int
    response_timeout: int
    tuned_for: Hardware | None = None
    networks: dict[str, NetworkRecord]
    built_with: dict[str, str]
    steps: dict[str, Step] = {}
    flags: dict[str, Condition] = {}
    members: dict[str, "Record"] = {}  # the steps' models, whose networks are among ours
    shared_layers: dict[str, SharedLayers] = {}  # by their folders in networks/

    def auto_workers(self, cores: int, gpus: int) -> int:
        """Return a worker for each core, or for each GPU if every worker copies the model there."""
        copies_on_gpu = gpus and self.device != "cpu" and self.shared_engine is False
        return gpus if copies_on_gpu else cores

    @property
    def warnings(self) -> list[str]:
        """The warnings to show wherever this model is described."""
        warnings = [
            f"RANDOM WEIGHTS in network {name!r}: for timing only, its answers mean nothing."
            for name, network in self.networks.items()
            if network.weights == "random"
        ]
        copies = sorted({each.test_copy for each in self.networks.values() if each.test_copy})
        return warnings + [f"TEST WEIGHTS from {each}, not the publisher's." for each in copies]


def parse_record(data: bytes) -> Record:
    fields = json.loads(data)
    if fields.get("format", FORMAT) > FORMAT:
        raise ValueError(
            f"it has archive format {fields['format']}, and this servekit reads up to {FORMAT}; "
            "upgrade servekit"
        )
    return Record.model_validate(fields)


def member_network(model: str, network: str) -> str:
    """The name in a pipeline's archive of one of a member's networks."""
    return f"{model}.{network}"
