"""Pack vision models into tuned TorchServe archives, serve them and measure them."""

import os

__version__ = "0.1.0"
__all__ = ["__version__"]

# These libraries report usage to their makers unless told not to before they are imported.
# This file ships in every archive and runs ahead of any other module of ours.
os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",
    NNCF_CI="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
