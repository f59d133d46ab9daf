"""The base of every handler: its files, its networks and its options."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from PIL.Image import Image

from servekit.runtime.clock import Clock
from servekit.runtime.engines.network import Network
from servekit.runtime.errors import RequestError
from servekit.runtime.frames.merging import Frame, merge_by_task
from servekit.runtime.handlers.options import BaseOptions
from servekit.runtime.left_out import restore
from servekit.runtime.media.pictures import Picture
from servekit.runtime.record import FILES_DIR, HANDLER_DIR, NETWORKS_DIR, Record, TensorSpec


class MissingFile(FileNotFoundError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The archive has no file {name!r}. List it under `files` in the model's YAML."
        )
        self.name = name


@dataclass
class Job:
    """One uploaded file, or one request's tensors, with the options of its request."""

    data: Any
    options: BaseOptions
    request: int  # the request's index in its batch
    picture: Picture | None = None  # a clip's frame, or the image that a pipeline's steps share
    # A pipeline's conditions need the result under these options too. It is put in `whole`.
    whole_options: BaseOptions | None = None
    whole: Any = None


class Handler(ABC):
    if TYPE_CHECKING:
        Options: ClassVar[Any]  # so that a subclass may define it as a nested class
    else:
        Options = BaseOptions
    task: ClassVar[str | None] = None
    """The kind of result that the replies are: the name of a task in servekit/tasks/."""
    may_share_process: ClassVar[bool] = False
    """Whether the handler can run as a thread beside other models. Subclasses don't inherit it."""
    _reads_pages: ClassVar[bool] = False

    def __init__(self, folder: Path, record: Record, networks: Mapping[str, Network]) -> None:
        self._folder = folder
        self._record = record
        self.networks = networks
        self._network_folders = [folder / NETWORKS_DIR / name for name in networks]

    def setup(self) -> None:  # noqa: B027
        """Runs once in each worker, before any request."""

    def check(self) -> None:  # noqa: B027
        """Runs once in the build's trial. Raise to keep the archive from being written."""

    def file(self, name: str) -> Path:
        """Find a file from the YAML's `files`, the handler's package or a network (labels.txt)."""
        for folder in [
            self._folder / FILES_DIR,
            self._folder / HANDLER_DIR,
            *self._network_folders,
        ]:
            restore(path := folder / name)
            if path.exists():
                return path
        raise MissingFile(name)

    def merge_frames(self, frames: Sequence[Frame], options: Any) -> Any:
        """Return the reply to a video or an animation, given the frames that were read."""
        return merge_by_task(self._record.task or self.task, frames, options)

    def _merge(
        self, frames: Sequence[Frame], options: Any, pictures: Callable[[], Iterator[Image]]
    ) -> Any:
        """Merge what `_answer_frames` gave. `pictures` decodes those frames again."""
        return self.merge_frames(frames, options)

    def _answer_frames(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        return self._answer(jobs, clock)

    def _warm_up(self) -> None:  # noqa: B027
        """Run whatever the example may not reach."""

    def _further_outputs(self) -> dict[str, tuple[TensorSpec, Callable[[Any], Any], object]]:
        """The v2 outputs that no method declares, each with how to get a row, and its padding."""
        return {}

    def _options_for(self, outputs: Sequence[str]) -> dict[str, object]:
        """The options with which only these v2 outputs are computed."""
        return {}

    @abstractmethod
    def _answer(self, jobs: Sequence[Job], clock: Clock) -> list[Any | RequestError]:
        """Return one result or error for each job, in order."""
