"""Embeddings: one vector for each image, for search and clustering."""

import base64
from typing import Any, Literal

import numpy as np
from pydantic import Field

from servekit.runtime import BaseOptions, Image, ImageHandler, NDArray, output


class Embedder(ImageHandler):
    task = "embedder"  # this also tells the build to leave out a classifier's last layer
    may_share_process = True  # remove this line from a copy that changes process-wide state

    class Options(BaseOptions):
        normalize: bool = Field(default=True, description="Scale the vector to length 1.")
        encoding: Literal["float", "base64"] = Field(
            default="float", description="base64 sends the vector as little-endian float32."
        )

    def setup(self) -> None:
        self.min_side = self.networks["model"].min_side

    def preprocess(self, image: Image) -> NDArray:
        return self.networks["model"].fit(image)

    def working_bytes(self, width: int, height: int) -> float:
        return 1.25 * width * height  # `fit` copies at most a grey image

    def predict(self, batch: NDArray) -> NDArray:
        """An exported transformer may give its tokens first, and then its pooled vector."""
        outputs = self.networks["model"](batch)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return np.asarray(next(each for each in outputs if np.squeeze(each[0]).ndim == 1))

    def postprocess(self, features: NDArray, options: Options) -> dict[str, Any]:
        vector = features.reshape(-1).astype(np.float64)
        if not np.isfinite(length := np.linalg.norm(vector)):
            raise ValueError("The network's output is not a number.")
        if options.normalize and length:
            vector /= length
        if options.encoding == "base64":
            return {"embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()}
        return {"embedding": [float(f"{each:.7g}") for each in vector.tolist()]}

    @output("embedding", "FP32", shape=[-1])
    def vector(self, reply: dict[str, Any]) -> Any:
        vector = reply["embedding"]
        return np.frombuffer(base64.b64decode(vector), "<f4") if isinstance(vector, str) else vector
