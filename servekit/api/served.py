"""What the server knows of each model version that it serves."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from servekit.front.reports import Availability

if TYPE_CHECKING:
    from servekit.runtime.record import Record, Signature

Json: TypeAlias = dict[str, Any]

# Every image or document handler has these tensors, whatever it adds to them.
_FILE_TENSORS: Json = {
    "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1], "optional": False}],
    "outputs": [{"name": "result", "datatype": "BYTES", "shape": [-1]}],
}
_FOREIGN = "This archive was not built by servekit, so its inputs and outputs are unknown."
_NEVER_LOADED = "This model has not loaded yet, so its options and further outputs are not listed."


@dataclass(frozen=True)
class ServedModel:
    name: str
    version: str
    is_default: bool
    state: Availability
    batch_size: int
    record: "Record | None"  # None for an archive built elsewhere
    description: Json | None  # from `Pipeline.describe`; None until a worker has loaded the model

    @property
    def takes_tensors(self) -> bool:
        return self._network_signature is not None

    @property
    def tensors(self) -> dict[str, list[Json]]:
        """The v2 `inputs` and `outputs`, as far as they are known."""
        if self.record is None:
            return {"inputs": [], "outputs": []}
        if self.description:
            return {side: self.description[side] for side in ("inputs", "outputs")}
        signature = self._network_signature
        return signature.public() if signature else _FILE_TENSORS

    @property
    def warnings(self) -> list[str]:
        """The warnings to show wherever this model is described."""
        if self.record is None:
            return [_FOREIGN]
        is_known = self.description or self.takes_tensors
        return self.record.warnings + ([] if is_known else [_NEVER_LOADED])

    @property
    def _network_signature(self) -> "Signature | None":
        network = self.record.networks.get("model") if self.record else None
        return network.signature if network else None
