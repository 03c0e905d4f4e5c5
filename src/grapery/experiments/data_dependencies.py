"""The data on which a user's environment, equations or policy depend, for a run's cache key.

An audit hook records the files that a run opens. It misses those read before the run, as at import, and those that a
native library opens, so the data that the user's objects hold is hashed as well.
"""

import hashlib
import os
import pickle
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

import numpy as np

from grapery.io.scripts import is_library_directory

_CODE_SUFFIXES = (".py", ".pyc", ".nbi", ".nbc")  # the key covers source files; the last two are Numba's cache
_SYSTEM_DIRECTORIES = {
    *map(Path, ("/proc", "/sys", "/dev", "/etc", sysconfig.get_path("stdlib"))),
    Path(__file__).parents[1],
}

_active_recorders: list[FileRecorder] = []
_hook_state = threading.local()


def _is_library_file(file: Path) -> bool:
    return any(directory in _SYSTEM_DIRECTORIES or is_library_directory(directory) for directory in file.parents)


# Files


def hash_data_file(path: str) -> str:
    """Return the digest of a file, or "" if it is no readable regular file."""
    with suppress(OSError):
        if Path(path).is_file():
            status = Path(path).stat()
            return _hash_file_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return ""


@cache
def _hash_file_version(path: str, *version: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileRecorder:
    """Records the data files that any thread opens."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        self._written: set[str] = set()

    @property
    def input_digests(self) -> dict[str, str]:
        """The digest of each file that was read and not written, as it was when it was first opened."""
        return {path: digest for path, digest in self._digests.copy().items() if path not in self._written}

    def record(self, path: str, is_write: bool) -> None:
        if is_write:
            self._written.add(path)
        elif path not in self._digests and not path.endswith(_CODE_SUFFIXES) and not _is_library_file(Path(path)):
            self._digests[path] = hash_data_file(path)


@contextmanager
def record_files() -> Iterator[FileRecorder]:
    _install_audit_hook()
    _active_recorders.append(recorder := FileRecorder())
    try:
        yield recorder
    finally:
        _active_recorders.remove(recorder)


@cache
def _install_audit_hook() -> None:
    """Install it once, since an audit hook cannot be removed."""
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[object, ...]) -> None:
    if not _active_recorders or event not in ("open", "os.rename", "sqlite3.connect"):
        return
    path = arguments[event == "os.rename"]
    if not isinstance(path, str | bytes | os.PathLike) or getattr(_hook_state, "is_recording", False):
        return
    flags = arguments[2] if event == "open" else 0
    is_write = event == "os.rename" or (isinstance(flags, int) and bool(flags & os.O_CREAT))
    _hook_state.is_recording = True  # hashing opens the file again
    try:
        for recorder in _active_recorders.copy():
            recorder.record(str(Path(os.fsdecode(path)).absolute()), is_write)
    finally:
        _hook_state.is_recording = False


# Objects


def hash_reachable_data(root: object) -> str:
    """Return a digest of the numbers, text and arrays that `root` holds, or that the user's code in it refers to."""
    digest = hashlib.sha256()
    visited: dict[int, object] = {}  # holds the objects, so that no id is reused
    stack = [root]
    while stack:
        value = stack.pop()
        if value is None or isinstance(value, int | float | str | bytes | np.generic):
            digest.update(repr(value).encode())
        elif id(value) not in visited:
            visited[id(value)] = value
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                digest.update(repr(value.shape).encode() + value.tobytes())
            else:
                stack += _list_references(value)
    return digest.hexdigest()


def _list_references(value: object) -> list[object]:
    match value:
        case np.ndarray():
            return [value.tolist()]
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=repr)
        case dict():
            return [*value.keys(), *value.values()]
        case FunctionType():
            return _list_function_references(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case ModuleType():
            return _list_attributes(vars(value)) if _is_user_file(getattr(value, "__file__", None)) else []
        case type():
            return [item for cls in value.__mro__ if _is_user_class(cls) for item in _list_attributes(vars(cls))]
        case np.random.Generator() | np.random.RandomState():
            return []
    if hasattr(type(value), "to_numpy"):  # a frame, series or index, whose attributes hold caches
        return [np.asarray(value), getattr(value, "columns", None), getattr(value, "index", None)]
    if type(value).__module__.partition(".")[0] in sys.stdlib_module_names and not isinstance(value, SimpleNamespace):
        return [getattr(value, "__wrapped__", None)]  # a logger or a lock holds the process's state, and no data
    if hasattr(value, "__dict__"):
        return [type(value), *_list_attributes(vars(value))]
    with suppress(Exception):  # a native object, such as MuJoCo's model, and pickling one can raise anything
        return [pickle.dumps(value)]
    return []


def _list_attributes(namespace: Mapping[str, object]) -> list[object]:
    items = sorted(namespace.items(), key=lambda item: item[0])
    return [value for name, value in items if isinstance(value, FunctionType) or not name.startswith("__")]


def _list_function_references(function: FunctionType) -> list[object]:
    references: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is unbound
            references.append(cell.cell_contents)
    codes = [function.__code__] if _is_user_file(function.__code__.co_filename) else []
    for code in codes:  # the list grows during the loop
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        references += [function.__globals__.get(name) for name in code.co_names]
    return references


def _is_user_file(name: str | None) -> bool:
    return name is not None and not name.startswith("<frozen") and not _is_library_file(Path(name))


def _is_user_class(cls: type) -> bool:
    """A script's class has no module, since the script is not imported."""
    module = sys.modules.get(cls.__module__)
    return module is None or cls.__module__ == "__main__" or _is_user_file(getattr(module, "__file__", None))
