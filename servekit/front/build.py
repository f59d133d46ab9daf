"""Builds the jar that adds the front to TorchServe, whose own jar is unchanged."""

import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from servekit.common.digests import digest, digest_path
from servekit.common.errors import UserError
from servekit.front.cache import cached

Swaps = dict[str, tuple[str, str]]

SOURCES = Path(__file__).parent
_COMPILER = ("-XX:TieredStopAtLevel=1", "-m", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none")
# TorchServe has no hook for the front. So copies of three of its classes go before its jar on the
# class path, each naming a class of ours in place of the one that it would use.
_SWAPS: Swaps = {
    "org/pytorch/serve/ServerInitializer.class": (
        "io/netty/handler/codec/http/HttpObjectAggregator",
        "servekit/front/Front$NewConnection",
    ),
    "org/pytorch/serve/ModelServer.class": (
        "org/pytorch/serve/wlm/WorkLoadManager",
        "servekit/front/Front",
    ),
    "org/pytorch/serve/grpcimpl/GRPCInterceptor.class": (
        "org/pytorch/serve/util/TokenAuthorization",
        "servekit/front/http/Tokens",
    ),
}


def front_jar(java: str, torchserve_jar: Path) -> bytes:
    if sys.platform != "linux":
        raise UserError("`serve` needs Linux. Run it in a container: see docs/kubernetes.md.")
    return compiled_jar(java, torchserve_jar, sorted(SOURCES.rglob("*.java")), _SWAPS)


def compiled_jar(java: str, torchserve_jar: Path, sources: list[Path], swaps: Swaps) -> bytes:
    """Return a jar's content. Compiling takes seconds, so the result is cached."""
    version = subprocess.run([java, "-fullversion"], capture_output=True)  # starts no JVM
    inputs = [digest_path(path) for path in (*sources, Path(__file__), torchserve_jar)]
    key = digest([inputs, version.stdout, version.stderr])
    return cached(key, lambda: _build(java, torchserve_jar, sources, swaps))


def _build(java: str, torchserve_jar: Path, sources: list[Path], swaps: Swaps) -> bytes:
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(content, "w") as jar:
        for name, (theirs, ours) in swaps.items():
            jar.writestr(name, _swapped(torchserve_jar, name, theirs, ours))
        command = [java, *_COMPILER, "-cp", str(torchserve_jar), "-d", folder, *map(str, sources)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise UserError(
                f"{java} can't compile servekit's Java ({' '.join(done.stdout.split())[:300]}). "
                "Install a JDK of version 17 or later, or Debian's default-jre-headless."
            )
        for path in Path(folder).rglob("*.class"):
            jar.writestr(str(path.relative_to(folder)), path.read_bytes())
    return content.getvalue()


def _swapped(torchserve_jar: Path, name: str, theirs: str, ours: str) -> bytes:
    with zipfile.ZipFile(torchserve_jar) as jar:
        code = jar.read(name)
    if code.count(_constant(theirs)) != 1:
        raise UserError(
            f"{torchserve_jar} is not TorchServe 0.12.0's. Run: pip install torchserve==0.12.0"
        )
    return code.replace(_constant(theirs), _constant(ours))


def _constant(name: str) -> bytes:
    """Encode a name as a class file does. The file holds no offsets, so its length may change."""
    return len(name).to_bytes(2) + name.encode()
