"""The checks that a new version must pass, once it is loaded, before it becomes the default."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.server.client import Client
from servekit.server.deploy.canary import run_canary
from servekit.server.deploy.comparison import Comparison, choose_files, default_inputs


@dataclass
class Checks:
    say: Callable[[str], None]
    warn: Callable[[str], None]
    images: Path | None
    min_agreement: float | None
    canary_percent: float | None
    canary_seconds: float

    def __post_init__(self) -> None:
        self._files = choose_files(self.images) if self.images else []  # fails before any loading

    def run(
        self, client: Client, live: Archive | None, new: Archive, example: bytes | None
    ) -> None:
        """Raises a UserError to refuse the new version."""
        if live is None:
            if self._files or self.min_agreement is not None or self.canary_percent:
                self.warn(f"{new.name} has no live version, so nothing is compared.")
            return
        self._compare(client, live, new, example)
        if self.canary_percent:
            run_canary(client, new, self.canary_percent, self.canary_seconds, self.say)

    def _compare(self, client: Client, live: Archive, new: Archive, example: bytes | None) -> None:
        own = {path: path.read_bytes for path in self._files}
        if inputs := own or default_inputs(new, live, example):
            noun = "file" if len(inputs) == 1 else "files"
            self.say(f"Comparing with the live version {live.version}, on {len(inputs):,} {noun}")
        comparison = Comparison(client, live, new, inputs)
        for line in [
            *comparison.lines(),
            *(comparison.accuracies(self.images) if self.images else ()),
        ]:
            self.say(line)
        share, least = comparison.agreement.value, self.min_agreement
        if share is None:
            problem = "The versions were not compared. Give --images that the live one answers."
            if least is not None:
                raise UserError(problem)
            self.say(problem)
        elif least is not None and share < least:
            raise UserError(f"The agreement of {share:.1%} is below --min-agreement {least:g}.")
        elif least is None and share < comparison.task.usual_agreement:
            self.warn(
                f"The new version agrees with the live one by only {share:.1%}. If that is not "
                f"intended, run `servekit rollback {new.name}`. --min-agreement refuses such a "
                "deploy."
            )
