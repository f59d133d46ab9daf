"""What the detector's handler must know: the fields of its Fitter and of its Layout."""

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from servekit.packaging.export.preprocessing.recipes import resolve_recipe
from servekit.packaging.export.proof import Library
from servekit.packaging.spec.model_file import NetworkEntry
from servekit.packaging.spec.schema import PreprocessSpec
from servekit.packaging.weights.loaded import DefaultPreprocessing
from servekit.runtime.record import Preprocess

Size = tuple[int, int]  # width and height
Mode = Literal["stretch", "letterbox", "inside", "shorter side", "own"]

FROM_0_TO_1 = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
LONGEST_OVER_SHORTER = 1333 / 800  # DETR's limit on the longer side


class Layout(NamedTuple):
    name: str
    unit: Literal["pixels", "shares"] | None = "pixels"
    boxes_first: bool = False
    has_extras: bool = False  # masks or keypoints, which follow the scores

    @property
    def is_in_format_1(self) -> bool:
        usual_unit = "shares" if self.name in ("softmax queries", "sigmoid queries") else "pixels"
        return self.unit in (usual_unit, None) and not (self.boxes_first or self.has_extras)


@dataclass(frozen=True)
class Fitting:
    mode: Mode
    shape: Size
    antialias: bool
    multiple: int | None = None
    network_stretches: bool = False
    padding: list[int] | None = None  # by default the colour that normalises to zero

    @property
    def has_one_size(self) -> bool:
        return self.mode == "stretch" or (self.mode == "letterbox" and not self.multiple)

    def recipe(self, entry: NetworkEntry, spec: PreprocessSpec) -> Preprocess:
        """The network's normalisation, with a size at which to export and try it."""
        keys = {"size": self.shape[::-1], "resize": "stretch", "antialias": None}
        plain = entry.with_keys(preprocess=spec.model_copy(update=keys))
        return resolve_recipe(plain, DefaultPreprocessing(PreprocessSpec()))

    def __str__(self) -> str:
        text = f"{self.mode}, {self.shape[0]} x {self.shape[1]}"
        return text if self.antialias else f"{text}, no antialiasing"


@dataclass(frozen=True)
class Facts:
    labels: list[str]
    layout: Layout
    fitting: Fitting
    recipe: Preprocess
    library: Library | None = None

    def to_json(self) -> str:
        fitting, mean = self.fitting, self.recipe.mean
        shapes = [fitting.shape, fitting.shape[::-1]][: 1 + (fitting.mode == "shorter side")]
        facts: dict[str, object] = {
            "format": 2,
            "outputs": {k: v for k, v in self.layout._asdict().items() if k != "has_extras"},
            "fitting": {
                "mode": fitting.mode,
                "shapes": shapes,
                "interpolation": self.recipe.interpolation,
                "padding": fitting.padding or [min(255, max(0, round(255 * n))) for n in mean],
            },
            "resizing": {
                "antialias": fitting.antialias,
                "multiple": fitting.multiple,
                "network_stretches": fitting.network_stretches,
            },
        }
        # A project's copy of the handler may read only format 1's keys, `layout` and `fitting`. It
        # must fail on the outputs that it would misread.
        if self.layout.is_in_format_1:
            facts["layout"] = self.layout.name
        return json.dumps(facts)


def by_shorter_side(shorter: int, longest_over_shorter: float) -> Size:
    return round(shorter * longest_over_shorter), shorter


def require_labels(entry: NetworkEntry, labels: list[str] | None) -> list[str]:
    if not labels:
        raise entry.error("labels", "these weights have no labels. Name a file with one a line.")
    return labels
