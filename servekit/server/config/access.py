"""Who can reach the server, and what they may do there."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Access:
    """The access options of `servekit serve`."""

    hosts: dict[str, str] = field(default_factory=dict)  # by listener
    declines_token: bool = False
    allows_deploy: bool = False
    certificate: Path | None = None
    key: Path | None = None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
