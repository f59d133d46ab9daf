"""A study's folder: everything measured so far, saved step by step so that it can be resumed."""

from pathlib import Path
from typing import TypeVar, get_args

from pydantic import BaseModel

from loadtests.study.design import Design, Table
from servekit.bench.analysis.runs import Run
from servekit.bench.load.plan import Target
from servekit.bench.report.folder import REPORT_FILE, make_folder, set_aside
from servekit.common.errors import UserError
from servekit.common.files import replace_file
from servekit.common.versioned import parse_versioned
from servekit.runtime.types import Json
from servekit.tuning.space import Candidate

FORMAT = 1
MARKDOWN_FILE = "study.md"
_INFO_FILE = "study.json"

SavedT = TypeVar("SavedT", bound=BaseModel)


class Trial(BaseModel):
    setting: Candidate
    throughput: float = 0.0
    problem: str | None = None


class ServerRecord(BaseModel):
    """A server's search, accuracy and failures in one table."""

    format: int = FORMAT
    trials: list[Trial] = []
    setting: Candidate | None = None  # the best that the search found
    target: Target | None = None
    read_back: Json | None = None  # the settings that the server reported
    right: list[bool] = []  # for each labelled photo, whether it got a true label
    restarts: list[str] = []  # the reason for each
    skipped: str | None = None
    failed: str | None = None


class Round(BaseModel):
    format: int = FORMAT
    runs: dict[str, Run] = {}
    memory_mib: dict[str, float] = {}


class StudyInfo(BaseModel):
    format: int = FORMAT
    design: Design
    images_sent: int
    images_left_out: int
    versions: dict[str, str]


class ResultStore:
    def __init__(self, out: Path | None, info: StudyInfo, restart: bool) -> None:
        self.info = info
        name = f"study-{info.design.model}-{info.design.key}"
        self.folder = make_folder(out or Path("results", name), name)
        path = self.folder / _INFO_FILE
        if restart:
            set_aside(self.folder, _INFO_FILE, MARKDOWN_FILE, REPORT_FILE, *get_args(Table))
        if not (earlier := _read(StudyInfo, path)):
            _write(info, path)
        elif changed := [key for key, new in info.design if getattr(earlier.design, key) != new]:
            raise UserError(
                f"{self.folder} holds a study that differs in {', '.join(changed)}. Name another "
                "--out, or add --restart, which moves that study into a subfolder."
            )

    def record(self, table: Table, key: str) -> ServerRecord | None:
        return _read(ServerRecord, self.folder / table / key / "entry.json")

    def save_record(self, table: Table, key: str, record: ServerRecord) -> None:
        _write(record, self.folder / table / key / "entry.json")

    def rounds(self, table: Table) -> list[Round]:
        saved = (_read(Round, self._round_file(table, n)) for n in range(self.info.design.rounds))
        return [each for each in saved if each]

    def has_round(self, table: Table, number: int) -> bool:
        return self._round_file(table, number).exists()

    def save_round(self, table: Table, number: int, result: Round) -> None:
        _write(result, self._round_file(table, number))

    def _round_file(self, table: Table, number: int) -> Path:
        return self.folder / table / "rounds" / f"{number + 1}.json"


def _read(kind: type[SavedT], path: Path) -> SavedT | None:
    if not path.exists():
        return None
    return parse_versioned(
        kind,
        path.read_bytes(),
        path,
        kind="study",
        if_newer="Upgrade servekit.",
        if_damaged="is damaged. Delete it to measure that part again, or add --restart.",
    )


def _write(saved: BaseModel, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, saved.model_dump_json().encode())
