"""The keys of a model's YAML. docs/models.md explains each."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
)

from servekit.common.archive import NAME_PATTERN
from servekit.runtime.record import (
    Activation,
    Channels,
    Crop,
    Device,
    GpuOptions,
    Hardware,
    Interpolation,
    Limits,
    Precision,
    Priority,
    Sleep,
)
from servekit.runtime.steps.spec import Condition, Step

HeadLayer = Literal[
    "linear", "batchnorm", "layernorm", "temperature", "dropout",
    "relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "hardswish", "tanh",
    "sigmoid", "softmax", "log_softmax",
]  # fmt: skip


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _count_or(word: str) -> BeforeValidator:
    def check(value: object) -> object:
        if _lower(value) == word or (type(value) is int and value >= 1):
            return _lower(value)
        raise ValueError(f"use {word}, or a whole number from 1")

    return BeforeValidator(check)


def _switch_or_auto(value: object) -> object:
    word = _lower(str(value))
    if word not in ("auto", "true", "false"):
        raise ValueError("use auto, true or false")
    return word if word == "auto" else word == "true"


def _height_and_width(value: Any) -> object:
    pair = [value, value] if type(value) is int else value
    if isinstance(pair, list) and len(pair) == 2 and all(type(n) is int and n > 0 for n in pair):
        return pair
    raise ValueError("use a number of pixels, or [height, width]")


def _resize(value: Any) -> object:
    if isinstance(value, list):
        return _height_and_width(value)
    if _lower(value) == "stretch" or (type(value) is int and value >= 1):
        return _lower(value)
    raise ValueError("use stretch, a whole number from 1, or [height, width]")


def _channels(value: object) -> object:
    return "grey" if _lower(value) == "gray" else _lower(value)


def _per_channel(value: Any) -> object:
    listed = value if isinstance(value, list) else [value]
    triple = listed * 3 if len(listed) == 1 else listed
    if len(triple) == 3 and all(type(n) in (int, float) for n in triple):
        return triple
    raise ValueError("use one number, or three as [red, green, blue]")


def _above_zero(triple: tuple[float, float, float]) -> tuple[float, float, float]:
    if min(triple) <= 0:
        raise ValueError("pixels are divided by it, so use numbers above 0")
    return triple


def _digest(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text):
        raise ValueError("use the 64 hex digits that sha256sum prints")
    return text


AnyCase = BeforeValidator(_lower)
Count = Annotated[int, Field(strict=True, ge=1, le=2**31 - 1)]
CountOrAuto = Annotated[int | Literal["auto"], _count_or("auto")]
SwitchOrAuto = Annotated[bool | Literal["auto"], BeforeValidator(_switch_or_auto)]
PerChannel = Annotated[tuple[float, float, float], BeforeValidator(_per_channel)]
Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class PreprocessSpec(Section):
    """Each key overrides the preprocessing that comes with the weights."""

    size: Annotated[tuple[int, int], BeforeValidator(_height_and_width)] | None = None
    resize: (
        Annotated[int | tuple[int, int] | Literal["stretch"], BeforeValidator(_resize)] | None
    ) = None
    crop: Annotated[Crop, AnyCase] | None = None
    channels: Annotated[Channels, BeforeValidator(_channels)] | None = None
    interpolation: Annotated[Interpolation, AnyCase] | None = None
    antialias: bool | None = None  # for a detector
    mean: PerChannel | None = None
    std: Annotated[PerChannel, AfterValidator(_above_zero)] | None = None


CHECKPOINT_KEYS = ("head", "prefix", "ignore")  # the network keys that only a state dict uses


class NetworkSpec(Section):
    weights: Text
    sha256: Annotated[str, AnyCase, AfterValidator(_digest)] | None = None
    architecture: Text | None = None
    arguments: dict[str, Any] = {}
    head: list[Annotated[HeadLayer, AnyCase]] | None = None
    prefix: str | None = None
    ignore: list[Text] = []
    labels: Text | None = None
    activation: Annotated[Activation, AnyCase] | None = None
    preprocess: PreprocessSpec | None = None
    precision: Annotated[Literal[Precision, "auto"], AnyCase] = "fp32"
    calibration: Text | None = None
    engine: Annotated[Literal["auto", "torch"], AnyCase] = "auto"
    positional_names: bool = Field(default=False, alias="positionalNames")
    defaults: dict[str, Any] = {}
    batching: bool = True


class LimitsSpec(Limits, Section):
    pass


class GpuSpec(GpuOptions, Section):
    pass


class HardwareSpec(Hardware, Section):
    pass


class ModelSpec(Section):
    handler: Text
    networks: dict[Name, NetworkSpec] = {}
    steps: dict[Name, Step] = {}
    flags: dict[Name, Condition] = {}
    options: dict[str, Any] = {}
    files: list[Text] = []
    example: Text | None = None
    limits: LimitsSpec = LimitsSpec()
    device: Annotated[Device, AnyCase] = "auto"
    workers: CountOrAuto = "auto"
    threads: CountOrAuto = "auto"
    shared_engine: SwitchOrAuto = Field(default="auto", alias="sharedEngine")
    priority: Annotated[Priority, AnyCase] = "normal"
    sleep: Annotated[Sleep, AnyCase] = "auto"
    gpu: GpuSpec = GpuSpec()
    batch_size: Count = Field(default=1, alias="batchSize")
    max_batch_delay: Count = Field(default=2, alias="maxBatchDelay")
    job_queue_size: Count = Field(default=128, alias="jobQueueSize")
    response_timeout: Count = Field(default=120, alias="responseTimeout")
    startup_timeout: Count = Field(default=120, alias="startupTimeout")
    tuned_for: HardwareSpec | None = Field(default=None, alias="tunedFor")

    @field_validator("max_batch_delay", mode="before")
    @classmethod
    def _refuse_zero_delay(cls, value: object) -> object:
        if value == 0:
            raise ValueError("TorchServe reads 0 as 100 ms; use 1 or more")
        return value

    def torchserve_settings(self) -> dict[str, object]:
        """The archive's model-config.yaml."""
        keys = ("batchSize", "maxBatchDelay", "jobQueueSize", "responseTimeout", "startupTimeout")
        settings = {k: value for k, value in self.model_dump(by_alias=True).items() if k in keys}
        # A worker count in an archive overrides the server's, so auto leaves it out.
        if self.workers != "auto":
            settings |= {"minWorkers": self.workers, "maxWorkers": self.workers}
        if self.device == "cpu":
            settings["deviceType"] = "cpu"
        return settings
