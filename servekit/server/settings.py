"""config.properties, with the command line's changes laid over it."""

import errno
import ipaddress
import json
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import javaproperties

from servekit.archive import Archive
from servekit.errors import UserError
from servekit.hardware import this_machine
from servekit.runtime.record import Hardware
from servekit.runtime.types import Json
from servekit.textfiles import read_text

# Each with TorchServe's default.
_LISTENERS = {"inference": 8080, "management": 8081, "metrics": 8082}
_GRPC_LISTENERS = {"grpc_inference": 7070, "grpc_management": 7071}
_DEFAULT_MAX_SIZE = 6_553_500


@dataclass
class Settings:
    path: Path
    properties: dict[str, str]
    environment: dict[str, str] = field(default_factory=dict)  # set over the inherited one

    @classmethod
    def read(cls, path: Path, port: int | None = None, host: str | None = None) -> "Settings":
        if not path.is_file():
            raise UserError(
                f"There is no config.properties in {path.parent.resolve()}. Go to your project's "
                "folder, or make one with `servekit init DIR`."
            )
        try:
            properties = javaproperties.loads(read_text(path))
        except ValueError as error:
            raise UserError(f"{path}: {error}. Write a backslash as two.") from None
        # Java would keep trailing spaces, and fail on them.
        settings = cls(path, {key: value.strip() for key, value in properties.items()})
        for offset, listener in enumerate(_LISTENERS):
            own_host, own_port = settings.address(listener)
            if host and listener == "inference":
                own_host = host
            settings.properties[f"{listener}_address"] = _url(
                own_host, port + offset if port else own_port
            )
        if not all(_is_loopback(settings.address(each)[0]) for each in ("inference", "management")):
            settings.properties["disable_token_authorization"] = "false"
        return settings

    @property
    def needs_token(self) -> bool:
        return self.properties.get("disable_token_authorization", "").lower() != "true"

    @property
    def max_request_size(self) -> int:
        return self.number("max_request_size", _DEFAULT_MAX_SIZE)

    @property
    def max_response_size(self) -> int:
        return self.number("max_response_size", _DEFAULT_MAX_SIZE)

    def number(self, key: str, default: int) -> int:
        value = self.properties.get(key, str(default))
        if not value.isdecimal():
            raise UserError(
                f"{self.path}: {key} can't be {value!r}. Use a whole number, with any comment on "
                "a line of its own."
            )
        return int(value)

    def address(self, listener: str) -> tuple[str, int]:
        key = f"{listener}_address"
        written = self.properties.get(key, _url("127.0.0.1", _LISTENERS[listener]))
        try:
            url = urlsplit(written.lower())
            if url.scheme == "http" and url.hostname and url.port:
                return url.hostname, url.port
        except ValueError:
            pass
        raise UserError(f"{self.path}: {key} can't be {written!r}. Write it as http://HOST:PORT.")

    def url(self, listener: str) -> str:
        """Where a client on this machine reaches it."""
        host, port = self.address(listener)
        return _url("127.0.0.1" if host == "0.0.0.0" else host, port)

    def check_ports(self) -> None:
        """TorchServe binds its ports last, after starting every worker, and names none."""
        addresses = {listener: self.address(listener) for listener in _LISTENERS}
        for listener, default in _GRPC_LISTENERS.items():
            if port := self.number(f"{listener}_port", default):
                addresses[listener] = self.properties.get(f"{listener}_address", "127.0.0.1"), port
        for listener, (host, port) in addresses.items():
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    probe.bind((host, port))
                except (OSError, OverflowError) as error:
                    if getattr(error, "errno", None) != errno.EADDRINUSE:
                        raise UserError(
                            f"Can't listen on {host}:{port} for {listener}: {error}. Choose "
                            "another IPv4 address or port."
                        ) from None
                    fix = "--port N" if listener in _LISTENERS else f"{listener}_port=0"
                    raise UserError(
                        f"Port {port} ({listener}) is taken. Stop what listens there, or choose "
                        f"another with {fix}."
                    ) from None

    def machine(self) -> Hardware:
        """As much of this one as the server may use."""
        machine = this_machine()
        del machine.gpus[self.number("number_of_gpu", len(machine.gpus)) :]
        return machine

    def per_model(self) -> Json:
        """The key `models`: settings by model and version, which an archive's own outrank."""
        try:
            models = json.loads(self.properties.get("models") or "{}")
            return {
                name: {v: dict(keys) for v, keys in each.items()} for name, each in models.items()
            }
        except (ValueError, TypeError, AttributeError):
            raise UserError(
                f'{self.path}: write models as JSON: {{"NAME": {{"1.0": {{"batchSize": 4}}}}}}.'
            ) from None

    def resolve_auto_workers(self, archives: Sequence[Archive], machine: Hardware) -> None:
        """With GPUs, TorchServe's own default is a worker for each, which would leave them idle."""
        if not machine.gpus or self.number("default_workers_per_model", 0):
            return
        models = self.per_model()
        for archive in archives:
            record = archive.record
            # An archive from before that key sizes its threads by TorchServe's rule.
            if record and record.workers == "auto" and "shared_engine" in record.model_fields_set:
                count = record.auto_workers(machine.cores, len(machine.gpus))
                keys = models.setdefault(archive.name, {}).setdefault(archive.version, {})
                keys.setdefault("maxWorkers", keys.setdefault("minWorkers", count))
        self.properties["models"] = json.dumps(models)

    def write(self, path: Path) -> None:
        path.write_text(javaproperties.dumps(self.properties, timestamp=False), encoding="latin-1")


def _url(host: str, port: int) -> str:
    return f"http://{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
