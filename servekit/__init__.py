"""Pack vision models into tuned TorchServe archives, serve them and measure them."""

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from servekit.common.errors import UserError
    from servekit.offline.model import Model
    from servekit.offline.remote_model import RemoteModel

__version__ = "0.2.0"
__all__ = ["Model", "RemoteModel", "UserError", "__version__", "connect", "load"]

# These libraries report usage to their makers unless told not to before they are imported.
# This file ships in every archive and runs ahead of any other module of ours.
os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",
    NNCF_CI="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)


def load(path: str | os.PathLike[str]) -> "Model":
    """Run a .mar in this process, with no server. It holds code, so load only what you trust."""
    from servekit.offline.model import Model

    return Model(path)


def connect(
    model: str,
    url: str | None = None,
    token: str | None = None,
    *,
    deadline: float = 600,
    concurrency: int = 16,
) -> "RemoteModel":
    """Use a served model as `load`'s is used. `url` defaults to this folder's server.

    Each image gets `deadline` seconds, waits for a busy server included.
    """
    from servekit.offline.remote_model import RemoteModel

    return RemoteModel(model, url, token, deadline, concurrency)


def __getattr__(name: str) -> object:
    """Imported on first use, since an archive has none of these."""
    if home := {
        "Model": "offline.model",
        "RemoteModel": "offline.remote_model",
        "UserError": "common.errors",
    }.get(name):
        return getattr(importlib.import_module(f"servekit.{home}"), name)
    raise AttributeError(f"module 'servekit' has no attribute {name!r}")
