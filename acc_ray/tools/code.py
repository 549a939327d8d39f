"""How a tool or an output class reaches an agent: by import path if it has one, else as a pickle."""

import inspect
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from hashlib import sha256
from importlib import import_module
from pathlib import Path, PurePath
from types import CodeType
from typing import Any, Protocol

import cloudpickle

from acc_ray.core.errors import BadInput, CodeUnavailable
from acc_ray.core.roles import Code
from acc_ray.core.values import digest_of
from acc_ray.journal.chain import artifact_digest
from acc_ray.tools.tool import Tool

MAX_PICKLE_BYTES = 32 * 2**20
_LOCALS = "__pydantic_parent_namespace__"
Loader = Callable[[Code, Sequence[str]], Any]  # code and import roots -> a tool, function or class


class CodeStore(Protocol):
    artifacts: list[bytes]

    def save(self, thing: Any) -> Code: ...


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        reduced = super().reducer_override(thing)
        # A pydantic class keeps every local of the function that defined it, and those must not reach the journal.
        if inspect.isclass(thing) and vars(thing).get(_LOCALS) and reduced is not NotImplemented:
            reduced[2][0][_LOCALS] = None
        return reduced


class PortableCode:
    """Saves code so that another process can load it."""

    def __init__(self) -> None:
        self.artifacts: list[bytes] = []

    def save(self, thing: Any) -> Code:
        inner = _unwrap(thing)
        if path := _import_path(inner):
            return Code(_file_digest(inner.__module__), path=path)
        try:
            _Pickler(buffer := io.BytesIO()).dump(thing)
            if len(pickled := buffer.getvalue()) > MAX_PICKLE_BYTES:
                raise ValueError(f"with the data it uses it takes {len(pickled):,} bytes")
        except Exception as error:  # noqa: BLE001 - a user's objects may raise anything
            raise BadInput(
                f"{inner.__name__} cannot be sent to an agent: {error}. Move it to a module that can be imported, "
                "or open connections and files inside it."
            ) from None
        self.artifacts.append(pickled)
        return Code(fingerprint(thing), artifact=artifact_digest(pickled))


def load(read_artifact: Callable[[str], bytes], code: Code, roots: Sequence[str]) -> Any:
    sys.path[:0] = [root for root in roots if root not in sys.path]
    if code.artifact:
        return cloudpickle.loads(read_artifact(code.artifact))
    assert code.path
    thing = resolve(code.path)
    if _digest_when_loaded(code.path.partition(":")[0]) != code.digest:
        raise CodeUnavailable(f"{code.path} has changed since the role was signed")
    return thing


def resolve(path: str) -> Any:
    module, colon, name = path.partition(":")
    if not (module and colon and name):
        raise ValueError("write it as package.module:name")
    return reduce(getattr, name.split("."), import_module(module))


def import_roots() -> tuple[str, ...]:
    """The part of this process's import path that an agent would not have by itself."""
    installed = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    roots = dict.fromkeys(Path(entry).resolve() for entry in sys.path)
    return tuple(str(root) for root in roots if root.is_dir() and not any(map(root.is_relative_to, installed)))


def fingerprint(thing: Any) -> str:
    """A digest of code and of the constants and helpers that it names, which is the same in every process."""
    return digest_of(list(_parts(_unwrap(thing), set())))


def _unwrap(thing: Any) -> Any:
    return thing.function if isinstance(thing, Tool) else thing


def _import_path(thing: Any) -> str | None:
    file = getattr(sys.modules.get(thing.__module__), "__file__", None)
    if not file or thing.__module__ == "__main__" or "<" in thing.__qualname__:
        return None
    path = f"{thing.__module__}:{thing.__qualname__}"
    try:
        return path if _unwrap(resolve(path)) is thing else None
    except AttributeError:
        return None


def _file_digest(module: str) -> str:
    return sha256(Path(sys.modules[module].__file__ or "").read_bytes()).hexdigest()


_digest_when_loaded = cache(_file_digest)


def _parts(thing: Any, seen: set[int]) -> Iterator[str]:
    """Mutable data is state, not code, and is left out."""
    if isinstance(thing, str | bytes | int | float | PurePath | None):
        yield repr(thing)
    elif isinstance(thing, tuple | frozenset):
        for item in thing if isinstance(thing, tuple) else sorted(thing, key=repr):
            yield from _parts(item, seen)
    elif isinstance(thing, CodeType):
        yield from _parts((thing.co_code, thing.co_consts, thing.co_names), seen)
    elif isinstance(thing, Tool):
        yield from _parts(thing.function, seen)
    elif inspect.ismethod(thing):
        yield from _parts((thing.__func__, type(thing.__self__)), seen)
    elif (inspect.isfunction(thing) or inspect.isclass(thing)) and id(thing) not in seen:
        first = not seen
        seen.add(id(thing))
        yield thing.__qualname__
        if first or not _import_path(thing):
            yield from _parts(_members(thing), seen)


def _members(thing: Any) -> tuple[object, ...]:
    if inspect.isclass(thing):
        return tuple(getattr(member, "__func__", member) for name, member in vars(thing).items() if name[:2] != "__")
    named = [thing.__globals__.get(name) for name in _names(thing.__code__)]
    enclosed = [cell.cell_contents for cell in thing.__closure__ or () if cell != type(cell)()]
    return (thing.__code__, thing.__defaults__, *named, *enclosed)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def is_on_disk(code: Code, roots: Sequence[str]) -> bool:
    """Whether a module's file is as it was pinned. It imports nothing."""
    stem = Path(*(code.path or "").partition(":")[0].split("."))
    files = (
        Path(root, name) for root in (*roots, *sys.path) for name in (stem.with_suffix(".py"), stem / "__init__.py")
    )
    return any(sha256(file.read_bytes()).hexdigest() == code.digest for file in files if file.is_file())
