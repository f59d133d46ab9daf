"""Reading stores.yaml, and resolving a URL or STORE:PATH to a file system and a path."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from servekit.common.errors import UserError
from servekit.common.files import read_text
from servekit.common.project import Project
from servekit.runtime.messages import suggest

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_STORE_NAME = r"[A-Za-z][\w-]*"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_EXTRAS |= dict.fromkeys(("az", "abfs", "abfss"), "azure")
_NOT_SECRET = re.compile(r"endpoint_url|region_name|project|account_name")
_CREDENTIAL = re.compile(
    r"AWS_(?!(DEFAULT_)?REGION$).*|AZURE_.*|FSSPEC_.*|GOOGLE_APPLICATION_CREDENTIALS"
    r"|SERVEKIT_(.*TOKEN|REDIS)"
)
_UNESCAPED = re.compile(r'[^!-~]|["<>]|%(?![0-9a-fA-F]{2})')
_TIMEOUT_SECONDS = 30
# The file systems' names for metadata that changes with a file's content, as its size may not.
_VALIDATORS = {"etag", "md5hash", "generation", "mtime", "lastmodified", "last_modified"}
_VALIDATORS |= {"content-md5", "digest"}  # HTTP's
_SETTLED_SECONDS = 60  # which allows for the two machines' clocks


class Store(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    url: str
    options: dict[str, Any] = {}  # passed to fsspec
    archives: list[str] = []  # loaded by a `serve` that names no model


@dataclass(frozen=True)
class Place:
    """A file or folder in a store, with its ${VARIABLES} not yet expanded."""

    shown: str  # safe to print
    url: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    def open(self) -> tuple[Any, str]:
        """Return the fsspec file system, and the path within it."""
        import fsspec

        url, options = _expand_variables(self.url), _expand_variables(self.options)
        scheme, separator, rest = url.partition("://")
        scheme = scheme.lower() if separator else ""
        if scheme in ("http", "https"):
            import aiohttp

            # aiohttp's default would end any download after five minutes, and wait that long.
            limit = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
            own = {"timeout": limit, "trust_env": True}
            options["client_kwargs"] = own | options.get("client_kwargs", {})
            if "?" in rest:  # aiohttp would rewrite the escapes that a signature covers
                host, mark, tail = re.split("([/?])", rest, maxsplit=1)
                rest = host + mark + _UNESCAPED.sub(lambda found: quote(found[0]), tail)
                options.setdefault("encoded", True)
        try:
            system, path = fsspec.core.url_to_fs(f"{scheme}://{rest}" if scheme else url, **options)
        except ImportError as error:
            fix = f'pip install ".[{_EXTRAS[scheme]}]"' if scheme in _EXTRAS else error
            raise UserError(f"{scheme}:// needs one more package: {fix}") from None
        except Exception as error:  # each library raises its own
            raise UserError(f"Can't open {self.shown}: {self.explain(error)}.") from None
        return system, path

    def explain(self, error: BaseException) -> str:
        """The error's text, with any credentials that it quotes removed."""
        if isinstance(error, FileNotFoundError):  # fsspec raises this for any HTTP failure
            error = error.__cause__ or FileNotFoundError("there is no such file")
        text = str(error).strip().rstrip(".") or type(error).__name__
        for secret in sorted(self._secrets(), key=len, reverse=True):
            for spelling in (secret, quote(secret), quote(secret, safe=""), unquote(secret)):
                text = text.replace(spelling, "***")
        return re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]+", "", text)

    def _secrets(self) -> set[str]:
        secret_options = {k: v for k, v in self.options.items() if not _NOT_SECRET.match(k)}
        written = list(_strings_in(secret_options))
        variables = _VARIABLE.findall(" ".join([self.url, *written]))
        secrets = {*written, *(os.environ.get(name, "").strip() for name in variables)}
        return {secret for secret in secrets if len(secret) > 3}


def read_stores(project: Project) -> Mapping[str, Store]:
    path = project.stores
    return _parse_stores(path, read_text(path)) if path.exists() else {}


@lru_cache(maxsize=1)  # a list of inputs may name a store on each of a million lines
def _parse_stores(path: Path, text: str) -> Mapping[str, Store]:
    """Parse stores.yaml. Errors never quote the file, since it may hold a secret."""
    try:
        fields = yaml.load(text, _NoRepeatedKeys) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML. Indent with "
            "spaces, put a space after each colon, and use each key once."
        ) from None
    if not isinstance(fields, dict):
        raise UserError(f"{path}: expected each store's name, with its `url:` indented below.")
    stores = {}
    for name, keys in fields.items():
        if not (re.fullmatch(_STORE_NAME, str(name)) and isinstance(keys, dict)):
            raise UserError(
                f"{path}: each store needs a name of letters, digits, - and _, with its `url:` "
                "indented below."
            )
        try:
            stores[str(name)] = Store.model_validate({k: v for k, v in keys.items() if v})
        except ValidationError as error:
            problem = error.errors()[-1]
            key = ".".join(map(str, problem["loc"]))
            advice = f"{problem['msg']}."
            if problem["type"] == "extra_forbidden":
                advice = f"unknown key. {suggest(key, Store.model_fields)} Credentials and "
                advice += "endpoints go under `options`."
            raise UserError(f"{path}: {name}.{key}: {advice}") from None
    return stores


def environment_for_handlers(project: Project) -> dict[str, str]:
    """This process's environment variables, without the credentials."""
    named = _VARIABLE.findall(read_text(project.stores)) if project.stores.exists() else []
    return {k: v for k, v in os.environ.items() if not (k in named or _CREDENTIAL.fullmatch(k))}


def find_place(project: Project, written: str) -> Place | None:
    """Resolve a URL or STORE:PATH. Returns None for a local path."""
    if re.match(r"[A-Za-z][\w+.-]*://", written):
        try:
            parts = urlsplit(written)
        except ValueError:
            raise UserError("That is not a URL. Write it as SCHEME://HOST/PATH.") from None
        is_web = parts.scheme in ("http", "https")
        host = parts.netloc.rpartition("@")[2] if is_web or ":" in parts.netloc else parts.netloc
        query = f"?{parts.query}" if parts.query and not is_web else ""  # a glob's ?
        return Place(f"{parts.scheme}://{host}{parts.path}{query}", written)
    named = re.fullmatch(rf"({_STORE_NAME}):(.*)", written)
    if not named or project.path(written).exists():
        return None
    return place_in_store(project, named[1], named[2])


def place_in_store(project: Project, name: str, path: str) -> Place:
    if name not in (stores := read_stores(project)):
        raise UserError(f"{project.stores} has no store {name!r}. {suggest(name, stores)}")
    store = stores[name]
    base, mark, query = store.url.partition("?")
    base = base if "://" in base or base.startswith("$") else str(project.path(base).absolute())
    return Place(
        f"{name}:{path}", f"{base.rstrip('/')}/{path.lstrip('/')}{mark}{query}", store.options
    )


class _NoRepeatedKeys(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last.

    ruamel.yaml has this check, but it reads `use_ssl: no` as text, and its warnings quote the file.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _expand_variables(value: Any) -> Any:
    def variable(match: re.Match[str]) -> str:
        if not (text := os.environ.get(match[1], "").strip()):
            raise UserError(f"stores.yaml needs the environment variable {match[1]}. Set it.")
        return text

    if isinstance(value, dict):
        return {key: _expand_variables(each) for key, each in value.items()}
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for each in value.values():
            yield from _strings_in(each)
    elif isinstance(value, str):
        yield value


def validators_of(facts: Mapping[str, Any]) -> dict[str, str]:
    """Those of fsspec's facts about a file that change with its content."""

    def validates(key: str) -> bool:
        if key.lower() == "last-modified":  # in whole seconds, so a recent one may hide a change
            date = parsedate_tz(str(facts[key]))
            return date is not None and mktime_tz(date) < time.time() - _SETTLED_SECONDS
        return key.lower() in _VALIDATORS

    return {key: str(facts[key]) for key in sorted(facts) if validates(key)}
