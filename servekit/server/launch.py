"""The JVM's command line and environment.

We run Java ourselves: `torchserve --start` exits 0 whatever happens, and passes on no signals.
"""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

from servekit.common.errors import UserError
from servekit.common.hardware import visible_gpus
from servekit.common.project import Project
from servekit.common.stores import environment_for_handlers
from servekit.runtime.cores import available_cores
from servekit.server.config.settings import Settings
from servekit.server.config.tokens import TOKEN_FILE

_OVERRIDES_CONFIG = re.compile(
    r"TS_(CONFIG_FILE|.*_ADDRESS|DISABLE_TOKEN_AUTHORIZATION|ENABLE_MODEL_API)"
)


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    if java := shutil.which(f"{home}/bin/java" if home else "java"):
        return java
    if home:
        raise UserError(f"JAVA_HOME is {home}, which has no bin/java. Correct it or unset it.")
    installers = {
        "apt-get": "sudo apt-get install -y default-jre-headless",
        "dnf": "sudo dnf install -y java-17-openjdk-headless",
        "brew": "brew install --cask temurin@17",
    }
    command = next((line for tool, line in installers.items() if shutil.which(tool)), None)
    fix = f"Run: {command}" if command else "Install it, and put java on PATH."
    raise UserError(f"TorchServe needs Java 17, and none was found. {fix}")


def installed_jar() -> Path:
    spec = importlib.util.find_spec("ts")
    assert spec and spec.origin, "torchserve is a dependency"
    return Path(spec.origin).with_name("frontend") / "model-server.jar"


def java_command(
    settings: Settings, config: Path, store: Path, front_jar: Path, temp: Path
) -> list[str]:
    frontend = installed_jar().parent
    plugins = settings.properties.get("plugins_path", "").removesuffix("/*")
    class_path = [str(front_jar), *(f"{folder}/*" for folder in (frontend, plugins) if folder)]
    return [
        find_java(),
        f"-Dmodel_server_home={frontend.parents[1]}",
        f"-Djava.io.tmpdir={temp}",
        f"-Dlog4j.configurationFile={Path(__file__).with_name('log4j2.xml').as_uri()}",
        # This sets the default worker count; older JVMs overlook cgroup v2 quotas.
        f"-XX:ActiveProcessorCount={available_cores()}",
        "-Xms48m",  # the default grows with the machine, and the JVM soon touches a third of it
        # The heap shrinks back after large uploads, and Netty keeps few of their buffers.
        *("-XX:MaxNewSize=16m", "-XX:MinHeapFreeRatio=10", "-XX:MaxHeapFreeRatio=30"),
        *("-XX:-ShrinkHeapInSteps", "-Dio.netty.allocator.maxOrder=8"),
        f"-Dservekit.allowanceBytes={settings.budget.allowance(available_cores())}",
        f"-Dservekit.hosts={','.join(settings.host_names)}",
        *([f"-Dservekit.tokenFile={temp / TOKEN_FILE}"] if settings.needs_token else []),
        f"-Dservekit.uploadBytes={max(settings.budget.size // 8, 3 * settings.max_request_size)}",
        *settings.properties.get("vmargs", "").split(),
        # Only the optimising compiler uses the CPU's AES instructions.
        *(["-XX:TieredStopAtLevel=4"] if settings.url("inference").startswith("https") else []),
        *("-cp", os.pathsep.join(class_path), "org.pytorch.serve.ModelServer"),
        *("--python", sys.executable, "-f", str(config), "-s", str(store)),
        "-ncs",  # or an old snapshot would override the config
    ]


def _gpu_variables() -> dict[str, str]:
    """TorchServe counts the entries of CUDA_VISIBLE_DEVICES, and exits unless all are integers. So
    it gets the GPUs' numbers, and the front gives its workers the user's own value."""
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(each.number for each in visible_gpus()) or "-1"}
    if (written := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        variables["SERVEKIT_VISIBLE_GPUS"] = written
    if "GPU-" in (written or ""):
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi numbers them
    return variables


def java_environment(settings: Settings, temp: Path, logs: Path) -> dict[str, str]:
    safe = environment_for_handlers(Project(settings.path.parent))  # workers inherit it
    inherited = {key: text for key, text in safe.items() if not _OVERRIDES_CONFIG.fullmatch(key)}
    # Engines are given their thread count. This keeps other libraries, and foreign archives,
    # from starting a thread a core in every worker.
    defaults = {"OMP_NUM_THREADS": "1"}
    ours = {
        "TEMP": temp,
        "TMPDIR": temp,
        "LOG_LOCATION": logs,
        "MALLOC_MMAP_THRESHOLD_": 2**20,  # or glibc would keep the JVM's freed direct buffers
        "SERVEKIT_DEFAULT_WORKERS": settings.number("default_workers_per_model", 0),
        "SERVEKIT_IDLE_CORES": temp / "idle-cores",
        "SERVEKIT_MAX_RESPONSE_SIZE": settings.max_response_size,
    }
    return (
        defaults
        | inherited
        | settings.environment
        | _gpu_variables()
        | {key: str(value) for key, value in ours.items()}
    )
