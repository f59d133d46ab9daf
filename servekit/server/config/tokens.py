"""The tokens that a server accepts. front/http/Tokens.java checks them."""

import json
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from servekit.common.errors import UserError
from servekit.common.project import Project
from servekit.common.versioned import parse_versioned

TOKEN_FILE = "tokens.json"  # the generated tokens in .servekit/, and those in force in the JVM's
SHORTEST_SAFE = 20


class Tokens(BaseModel):
    format: Literal[1] = 1
    inference: list[str]  # commands send the first
    management: list[str]

    @classmethod
    def of(cls, project: Project) -> Self:
        """The project's generated tokens, with any in SERVEKIT_TOKEN in place of the first kind."""
        if not (path := project.state / TOKEN_FILE).exists():
            inference, management = (secrets.token_hex(32) for _ in range(2))
            cls(inference=[inference], management=[management]).write(path)
        kept = cls.read(path)
        return kept.model_copy(update={"inference": own_tokens() or kept.inference})

    @classmethod
    def read(cls, path: Path) -> Self:
        advice = {
            "if_newer": "Upgrade servekit.",
            "if_damaged": "is damaged. Remove it for new ones.",
        }
        return parse_versioned(cls, path.read_bytes(), path, kind="token", **advice)

    def write(self, path: Path) -> None:
        _write_secret(path, self.model_dump_json())

    def write_key_file(self, project: Project) -> None:
        """Write the file in which TorchServe's users look for their keys."""
        keys = {"inference": {"key": self.inference[0]}, "management": {"key": self.management[0]}}
        with suppress(OSError):  # a pod's folder is read-only
            _write_secret(key_file(project), json.dumps(keys, indent=2))


def own_tokens() -> list[str]:
    tokens = os.environ.get("SERVEKIT_TOKEN", "").replace(",", " ").split()
    if not all(re.fullmatch(r"[!-~]+", each) for each in tokens):
        raise UserError("SERVEKIT_TOKEN may hold only ASCII. Make a token: openssl rand -hex 32")
    return tokens


def key_file(project: Project) -> Path:
    return project.root / "key_file.json"


def _write_secret(path: Path, text: str) -> None:
    (new := path.with_name(f".{path.name}.new")).unlink(missing_ok=True)
    new.touch(0o600)
    new.write_text(text)
    new.replace(path)
