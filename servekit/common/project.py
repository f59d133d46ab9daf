"""A project folder and the paths in it."""

from dataclasses import dataclass
from pathlib import Path

from servekit.common.errors import UserError
from servekit.runtime.messages import suggest


def starter_folder() -> Path:
    """The files that the wheel carries for projects. In a checkout, they are the repository's."""
    package = Path(__file__).parents[1]
    return package / "starter" if (package / "starter").is_dir() else package.parent


def handlers_in(folder: Path) -> dict[str, Path]:
    """The file or package of each handler in a folder, by the handler's name."""
    files = {path.stem: path for path in folder.glob("[!_.]*.py")}
    return files | {path.parent.name: path.parent for path in folder.glob("*/__init__.py")}


def built_in_handlers() -> dict[str, Path]:
    return handlers_in(starter_folder() / "handlers")


@dataclass(frozen=True)
class Project:
    root: Path = Path()

    @property
    def config(self) -> Path:
        return self.root / "config.properties"

    @property
    def handlers(self) -> Path:
        return self.root / "handlers"

    @property
    def store(self) -> Path:
        return self.root / "model_store"

    @property
    def stores(self) -> Path:
        return self.root / "stores.yaml"

    @property
    def state(self) -> Path:
        return self.root / ".servekit"

    @property
    def members(self) -> Path:
        """The archives that were built only as steps of pipelines."""
        return self.state / "members"

    def path(self, written: str) -> Path:
        """Resolve a path from a YAML file. A relative path starts at the project folder."""
        return self.root / Path(written).expanduser()

    def model_files(self) -> list[Path]:
        files = sorted((self.root / "models").glob("[!.]*"))
        return [file for file in files if file.suffix.lower() in (".yaml", ".yml")]

    def model_names(self) -> list[str]:
        return [file.stem for file in self.model_files()]

    def model_file(self, model: str) -> Path:
        files = self.model_files()
        if not files:
            raise self.no_models_error()
        path = Path(model).resolve() if Path(model).is_file() else None
        found = [f for f in files if f.stem == model or (path and f.resolve() == path)]
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]} both define {model}. Remove one.")
        if not found:
            hint = suggest(model, self.model_names())
            raise UserError(f"There is no models/{model}.yaml. {hint}")
        return found[0]

    def no_models_error(self) -> UserError:
        return UserError(
            f"There is no models/*.yaml in {self.root.resolve()}. Go to your project's "
            "folder, or make one with `servekit init DIR`."
        )

    def archive_path(self, model: str) -> Path:
        """Find a built archive by its name in model_store/, or by its path."""
        if model.lower().endswith(".mar"):
            for path in (Path(model), self.store / model):
                if path.is_file():
                    return path
            raise UserError(f"There is no file {model}.")
        path = self.store / f"{model}.mar"
        if path.is_file():
            return path
        if model in self.model_names():
            raise UserError(f"{model} is not built yet. Run `servekit archive {model}`.")
        names = [path.stem for path in self.archive_paths()]
        raise UserError(f"There is no archive {model!r} in {self.store}/. {suggest(model, names)}")

    def archive_paths(self) -> list[Path]:
        return sorted(self.store.glob("[!.]*.mar"))
