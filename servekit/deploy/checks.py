"""The checks that a new version must pass, once it is loaded, before it becomes the default."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from servekit.common.archive import Archive
from servekit.common.errors import UserError
from servekit.deploy.agreement import Agreement
from servekit.deploy.canary import run_canary
from servekit.deploy.comparison import Comparison, choose_files, default_inputs
from servekit.deploy.shadow import run_shadow
from servekit.runtime.record import HANDLER_DIR, LABELS_FILE, NETWORKS_DIR
from servekit.server.client import Client

_ROUNDING_SHARE = 0.8  # of the usual agreement. Below it, even a change of precision is a warning.


@dataclass
class Checks:
    say: Callable[[str], None]
    warn: Callable[[str], None]
    images: Path | None
    min_agreement: float | None
    canary_percent: float | None
    canary_seconds: float
    shadow_percent: float | None
    shadow_seconds: float

    def __post_init__(self) -> None:
        self._files = choose_files(self.images) if self.images else []  # fails before any loading

    def run(
        self, client: Client, live: Archive | None, new: Archive, example: bytes | None
    ) -> None:
        """Raises a UserError to refuse the new version."""
        if live is None:
            if (
                self._files
                or self.min_agreement is not None
                or self.canary_percent
                or self.shadow_percent
            ):
                self.warn(f"{new.name} has no live version, so nothing is compared.")
            return
        self._compare(client, live, new, example)
        if self.shadow_percent:
            found = run_shadow(
                client, live, new, self.shadow_percent, self.shadow_seconds, self.say
            )
            if found.share.value is None:
                raise UserError(
                    f"The shadow compared no request in {self.shadow_seconds:g} s. It needs HTTP "
                    "requests that name no version, and an idle core. Raise --shadow or "
                    "--shadow-seconds."
                )
            for line in found.lines():
                self.say(line)
            self._judge(found, live, new)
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
        if comparison.agreement.share.value is not None or not self.shadow_percent:
            self._judge(comparison.agreement, live, new)

    def _judge(self, found: Agreement, live: Archive, new: Archive) -> None:
        share, least = found.share.value, self.min_agreement
        if share is None:
            problem = "The versions were not compared. Give --images that the live one answers."
            if least is not None:
                raise UserError(problem)
            self.say(problem)
        elif least is not None and share < least:
            raise UserError(f"The agreement of {share:.1%} is below --min-agreement {least:g}.")
        elif least is None and share < (usual := found.task.usual_agreement):
            if share >= _ROUNDING_SHARE * usual and differ_only_in_precision(live, new):
                self.say("The versions differ only in their precision, so this is rounding.")
                return
            self.warn(
                f"The new version agrees with the live one by only {share:.1%}. If that is not "
                f"intended, run `servekit rollback {new.name}`. --min-agreement refuses such a "
                "deploy."
            )


def differ_only_in_precision(a: Archive, b: Archive) -> bool:
    """Whether two archives run the same fp32 networks, handler and options, rounded differently."""

    def facts(archive: Archive) -> tuple[object, object]:
        if not (record := archive.record):
            return None, None
        networks = record.networks
        graphs = {f"{NETWORKS_DIR}/{n}/{e}" for n in networks for e in networks[n].reference.files}
        files = {
            name: checksum
            for name, checksum in archive.checksums().items()
            if name in graphs or name.startswith(f"{HANDLER_DIR}/") or name.endswith(LABELS_FILE)
        }
        recipes = [(each.preprocess, each.activation) for each in networks.values()]
        settings = record.model_dump(include={"options", "steps", "flags"})
        return (files, recipes, settings), [each.tuned.precision for each in networks.values()]

    (model, precisions), (other_model, other_precisions) = facts(a), facts(b)
    return model == other_model and precisions != other_precisions
