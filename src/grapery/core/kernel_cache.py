"""The disk cache of compiled kernels, keyed on the code that each kernel uses.

Numba's own cache watches only the file that defines a kernel, so it runs stale code after a callee or a constant in
another file changes. Here the key covers the bytecode and the constants of everything that the kernel can reach, and
not docstrings, comments or line numbers. It also covers the source of `kernel_compiler.py`. Each key names one file, so
concurrent processes share no index.
"""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from inspect import CO_HAS_DOCSTRING
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import serialize, types
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.datamodel.models import DataModel
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.misc.appdirs import AppDirs

from grapery.core import kernel_compiler

# For each function that `overload` gave a compiled implementation: that implementation and its options.
OVERLOADS: dict[Callable[..., object], object] = {}

_COMPILER_SETTINGS = ("BOUNDSCHECK", "OPT", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "SLP_VECTORIZE")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_config: Any = numba.config  # its attributes are created at import time


class KernelCache(NullCache):
    """Numba's cache interface for one kernel. A missing, damaged or unwritable file costs only a compilation."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, signature: tuple[types.Type, ...], target_context: Any) -> CompileResult | None:
        target_context.refresh()
        try:
            content = self._get_path(signature).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(payload).digest():
            return None
        return CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, signature: tuple[types.Type, ...], result: CompileResult) -> None:
        # Dynamic globals are addresses in this process. With NUMBA_OPT=0, a call of another kernel leaves one.
        if result.library.has_dynamic_globals:  # type: ignore[attr-defined]
            return
        payload = serialize.dumps(result._reduce())
        with suppress(OSError):
            path = self._get_path(signature)
            temporary_path = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
            try:
                temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_path(self, signature: tuple[types.Type, ...]) -> Path:
        compiler = (
            sys.version,
            numba.__version__,
            np.__version__,
            self._dispatcher.targetctx.codegen().magic_tuple(),  # type: ignore[attr-defined]
            [getattr(_config, name) for name in _COMPILER_SETTINGS],
            _digest_compiler(),
        )
        key = "\n".join(_describe_value((repr(compiler), signature, self._dispatcher), set()))
        digest = hashlib.sha256(key.encode()).hexdigest()[:32]
        return _find_cache_directory() / f"{self._dispatcher.py_func.__name__}-{digest}.nbc"


@cache
def _digest_compiler() -> str:
    return hashlib.sha256(Path(kernel_compiler.__file__).read_bytes()).hexdigest()


@cache
def _find_cache_directory() -> Path:
    """Return the first writable one of NUMBA_CACHE_DIR, the installed package and the user's cache directory."""
    directories = [Path(__file__).parents[1] / "__pycache__", Path(AppDirs("grapery", False).user_cache_dir)]
    if _config.CACHE_DIR:
        directories.insert(0, Path(_config.CACHE_DIR) / "grapery")
    for directory in directories:
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    raise PermissionError("no cache directory is writable")


def _is_in_package(module_name: str) -> bool:
    return module_name.partition(".")[0] == __name__.partition(".")[0]


def _describe_value(value: object, visited: set[object]) -> Iterator[str]:
    """Yield strings that change whenever code that refers to `value` would compile differently."""
    match value:
        case Dispatcher():
            yield from _describe_value(value.targetoptions, visited)
            yield from _describe_reference(value.py_func, visited, is_followed=True)
        case _Intrinsic():
            # An intrinsic also depends on the data models that its module registers, which it does not name.
            members = value._defn.__globals__.values()
            classes = [cls for cls in members if isinstance(cls, type) and issubclass(cls, types.Type | DataModel)]
            yield from _describe_value((value._defn, classes), visited)
        case FunctionType() | type():
            yield from _describe_reference(value, visited, is_followed=_is_in_package(value.__module__))
        case types.BaseNamedTuple():
            yield from _describe_value((value.instance_class, tuple(value)), visited)  # type: ignore[attr-defined, arg-type]
        case types.BaseTuple() | tuple() | list():
            yield f"{len(value)} items"
            yield from _describe_value(type(value), visited)
            for item in value:  # type: ignore[union-attr]
                yield from _describe_value(item, visited)
        case dict():
            yield from _describe_value(list(value.items()), visited)
        case set() | frozenset():
            yield repr(sorted(map(repr, value)))
        case np.ndarray():
            yield repr((value.dtype, value.tolist()))
        case ModuleType():
            yield value.__name__
        case object(__wrapped__=function):  # the repr of a wrapper such as `functools.cache` holds an address
            yield from _describe_value(function, visited)
        case _:
            yield repr(value)


def _describe_reference(definition: FunctionType | type, visited: set[object], *, is_followed: bool) -> Iterator[str]:
    """Yield the name of `definition` and, on the first visit if `is_followed`, its contents."""
    yield f"{definition.__module__}.{definition.__qualname__}"
    if is_followed and definition not in visited:
        visited.add(definition)
        yield from _describe_definition(definition, visited)


def _describe_definition(definition: FunctionType | type, visited: set[object]) -> Iterator[str]:
    """Yield the fields or the methods of a class, or the code, defaults, closure and overload of a function."""
    if isinstance(definition, type):
        if hasattr(definition, "_fields"):  # Numba compiles no method of a named tuple
            members = [definition._fields, getattr(definition, "_field_defaults", None)]
        else:
            members = [member for member in vars(definition).values() if isinstance(member, FunctionType)]
        yield from _describe_value(members, visited)
        return
    closure = [cell.cell_contents for cell in definition.__closure__ or ()]
    yield from _describe_value((definition.__defaults__, closure, OVERLOADS.get(definition)), visited)
    yield from _describe_code(definition.__code__, definition.__globals__, visited)


def _describe_code(code: CodeType, namespace: dict[str, object], visited: set[object]) -> Iterator[str]:
    """Yield the bytecode and constants of `code`, and the globals and module attributes that it names."""
    yield repr((code.co_code, code.co_names, code.co_varnames[: code.co_argcount]))
    for constant in code.co_consts[bool(code.co_flags & CO_HAS_DOCSTRING) :]:
        if isinstance(constant, CodeType):
            yield from _describe_code(constant, namespace, visited)
        else:
            yield from _describe_value(constant, visited)
    referenced = [namespace[name] for name in code.co_names if name in namespace]
    modules = [value for value in referenced if isinstance(value, ModuleType) and _is_in_package(value.__name__)]
    attributes = [vars(module)[name] for module in modules for name in code.co_names if name in vars(module)]
    yield from _describe_value(referenced + attributes, visited)
