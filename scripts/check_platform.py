"""Stop before pip does, with the reason, on a machine where servekit can't be installed."""

import platform
import sys

if tuple(map(int, platform.python_version_tuple()[:2])) < (3, 11):
    sys.exit("servekit needs Python 3.11 or newer: make PYTHON=python3.11")
library, version = platform.libc_ver()
is_old = library == "glibc" and tuple(map(int, version.split(".")[:2])) < (2, 35)
if is_old and platform.machine() == "aarch64":
    sys.exit(
        f"On aarch64, OpenVINO needs glibc 2.35 or newer, and this system has {version}. Use "
        "Ubuntu 22.04, Debian 12 or a container (docs/kubernetes.md)."
    )
