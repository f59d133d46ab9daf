"""TorchServe's settings: config.properties, overridden by the command line."""

import errno
import json
import re
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import javaproperties

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.hardware import this_machine
from servekit.runtime.record import Hardware
from servekit.runtime.sizing import worker_count
from servekit.runtime.types import Json
from servekit.server.config.access import Access, is_loopback
from servekit.server.config.tls import KeyPair
from servekit.server.config.tokens import SHORTEST_SAFE, own_tokens
from servekit.supervisor.budget import Budget

# TorchServe's listeners, with their default ports.
_LISTENERS = {"inference": 8080, "management": 8081, "metrics": 8082}
_GRPC_LISTENERS = {"grpc_inference": 7070, "grpc_management": 7071}
_DEFAULT_MAX_SIZE = 6_553_500
_MAX_RESPONSE_SIZE = 128 * 2**20  # TorchServe's default is too small for a searchable PDF


@dataclass
class Settings:
    path: Path
    properties: dict[str, str]
    environment: dict[str, str] = field(default_factory=dict)  # extra variables for the JVM
    key_pair: KeyPair | None = None
    budget: Budget = field(default_factory=lambda: Budget.of(None))
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path, port: int | None = None, access: Access | None = None) -> "Settings":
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
        settings.properties.setdefault("max_response_size", str(_MAX_RESPONSE_SIZE))
        settings._set_addresses(port, access or Access())
        settings._apply_access_rules(access or Access())
        return settings

    def _set_addresses(self, first_port: int | None, access: Access) -> None:
        for offset, listener in enumerate(_LISTENERS):
            scheme, host, port = self._split_address(listener)
            host = access.hosts.get(listener, host)
            if access.certificate and (listener == "inference" or not is_loopback(host)):
                scheme = "https"
            port = first_port + offset if first_port else port
            if not re.fullmatch(r"[\w.-]+", host):
                raise UserError(
                    f"The {listener} host can't be {host!r}. Give a name or an IPv4 address alone."
                )
            self.properties[f"{listener}_address"] = f"{scheme}://{host}:{port}"
        if any(self._split_address(listener)[0] == "https" for listener in _LISTENERS):
            self.key_pair = KeyPair.read(
                access.certificate or self._tls_file("certificate_file"),
                access.key or self._tls_file("private_key_file"),
            )

    def _tls_file(self, key: str) -> Path:
        if not self.properties.get(key):  # TorchServe would make up a certificate, and not say so
            raise UserError(
                f"{self.path} has an https address, and no {key}. Set it, or give --tls-cert and "
                "--tls-key."
            )
        return self.path.parent / Path(self.properties[key]).expanduser()

    def _apply_access_rules(self, access: Access) -> None:
        properties = self.properties
        hosts = [self.address(listener)[0] for listener in ("inference", "management")]
        hosts += [properties.get(f"{each}_address", "127.0.0.1") for each in _GRPC_LISTENERS]
        is_exposed = not all(map(is_loopback, hosts))
        if access.declines_token:
            if access.allows_deploy and not is_loopback(self.address("management")[0]):
                raise UserError(
                    "With --allow-deploy and --no-token, anyone who reaches the management address "
                    "could load code. Keep that address on loopback, or keep the token."
                )
            properties["disable_token_authorization"] = "true"
            if is_exposed:
                self.warnings.append("With --no-token, anyone who can reach the server may use it.")
        elif is_exposed:
            properties["disable_token_authorization"] = "false"
        if access.allows_deploy:
            properties["enable_model_api"] = "true"
        properties.setdefault("allowed_urls", "(?!)")  # TorchServe's default is every URL
        if self.needs_token and any(len(each) < SHORTEST_SAFE for each in own_tokens()):
            self.warnings.append(
                "A token in SERVEKIT_TOKEN is short enough to guess. Make one: openssl rand -hex 32"
            )

    @property
    def host_names(self) -> list[str]:
        """The names that a request's Host may have, where no token is checked."""
        named = self.properties.get("allowed_hosts", "").replace(",", " ").split()
        own = ["localhost", socket.gethostname(), *(self.address(each)[0] for each in _LISTENERS)]
        bare = (re.sub(r"^\w+://|\.?(:\d+)?/?$", "", each.lower()) for each in own + named)
        return list(dict.fromkeys(bare))

    @property
    def needs_token(self) -> bool:
        return self.properties.get("disable_token_authorization", "").lower() != "true"

    @property
    def max_request_size(self) -> int:
        return self.number("max_request_size", _DEFAULT_MAX_SIZE)

    @property
    def max_response_size(self) -> int:
        return self.number("max_response_size", _MAX_RESPONSE_SIZE)

    def number(self, key: str, default: int) -> int:
        value = self.properties.get(key, str(default))
        if not value.isdecimal():
            raise UserError(
                f"{self.path}: {key} can't be {value!r}. Use a whole number, with any comment on "
                "a line of its own."
            )
        return int(value)

    def address(self, listener: str) -> tuple[str, int]:
        return self._split_address(listener)[1:]

    def _split_address(self, listener: str) -> tuple[str, str, int]:
        key = f"{listener}_address"
        written = self.properties.get(key, f"http://127.0.0.1:{_LISTENERS[listener]}")
        try:
            url = urlsplit(written.lower())
            if url.scheme in ("http", "https") and url.hostname and url.port:
                return url.scheme, url.hostname, url.port
        except ValueError:
            pass
        raise UserError(f"{self.path}: {key} can't be {written!r}. Write it as http://HOST:PORT.")

    def url(self, listener: str) -> str:
        """The URL at which a client on this machine reaches a listener."""
        scheme, host, port = self._split_address(listener)
        return f"{scheme}://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}"

    def check_ports(self) -> None:
        """Check that the ports are free. TorchServe binds them last, and names none on failure."""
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
        """This machine's hardware, limited to the GPUs that the server may use."""
        machine = this_machine()
        del machine.gpus[self.number("number_of_gpu", len(machine.gpus)) :]
        return machine

    def per_model(self) -> Json:
        """Parse the key `models`: settings by model and version. An archive's own override them."""
        try:
            models = json.loads(self.properties.get("models") or "{}")
            return {
                name: {v: dict(keys) for v, keys in each.items()} for name, each in models.items()
            }
        except (ValueError, TypeError, AttributeError):
            raise UserError(
                f'{self.path}: write models as JSON: {{"NAME": {{"1.0": {{"batchSize": 4}}}}}}.'
            ) from None

    def of_archive(self, archive: Archive) -> Json:
        """One archive's settings in the key `models`."""
        versions = self.per_model().get(archive.name, {})
        return dict(versions.get(archive.version) or versions.get(archive.built_as) or {})

    def follow_renamed(self, archives: Sequence[Archive]) -> None:
        """Copy an archive's settings in `models` to the version that a deploy gave it."""
        for archive in archives:
            if archive.built_as and (own := self.of_archive(archive)):
                models = self.per_model()
                models[archive.name][archive.version] = own
                self.properties["models"] = json.dumps(models)

    def workers_for(self, archive: Archive, machine: Hardware | None = None) -> int:
        machine, record = machine or self.machine(), archive.record
        # An archive from before the key shared_engine sizes its threads by TorchServe's own rule.
        if record and record.workers == "auto" and "shared_engine" not in record.model_fields_set:
            record = None
        own = self.of_archive(archive).get("minWorkers")
        configured = int(own or self.number("default_workers_per_model", 0))
        return worker_count(record, machine.cores, len(machine.gpus), configured)

    def resolve_auto_workers(self, archives: Sequence[Archive], machine: Hardware) -> None:
        """Set the counts for `workers: auto`. TorchServe's one worker a GPU leaves GPUs idle."""
        if not machine.gpus or self.number("default_workers_per_model", 0):
            return
        models = self.per_model()
        for archive in archives:
            if archive.record and archive.record.workers == "auto":
                count = self.workers_for(archive, machine)
                keys = models.setdefault(archive.name, {}).setdefault(archive.version, {})
                keys.setdefault("maxWorkers", keys.setdefault("minWorkers", count))
        self.properties["models"] = json.dumps(models)

    def warnings_for(self, archive: Archive, machine: Hardware | None = None) -> Iterator[str]:
        """Name the ways in which an archive does not suit these settings or this machine."""
        if not (record := archive.record):
            return
        if record.limits.request_mib * 2**20 > self.max_request_size:
            yield (
                f"{record.name} takes {record.limits.request_mib:g} MiB a request, but "
                "TorchServe's limit is lower. Raise max_request_size in config.properties."
            )
        if record.tuned_for and record.tuned_for != (here := machine or self.machine()):
            yield (
                f"{record.name} was tuned for other hardware: {record.tuned_for}, and this machine "
                f"has {here}. Run `servekit tune {record.name}` here, or remove tunedFor from its "
                "YAML."
            )

    def write(self, path: Path) -> None:
        path.write_text(javaproperties.dumps(self.properties, timestamp=False), encoding="latin-1")
