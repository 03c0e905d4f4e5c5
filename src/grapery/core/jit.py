"""JIT compilation of kernels with Numba, and their parallel execution in a thread pool.

Kernels release the GIL and take a range of items, so one compiled function serves both the serial and the threaded
case. Unlike `prange`, that survives `fork`, may be called from the user's threads, and compiles once.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numba
import numpy as np
from numba import extending

from grapery.core.kernel_cache import OVERLOADS, KernelCache
from grapery.core.kernel_compiler import InlineDispatcher, KernelCompiler

# Casts for kernels, whose results Numba treats as `int`. An unsigned index skips the check for negative indices.
uint32: Any = np.uint32
int64: Any = np.int64
uint64: Any = np.uint64

THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_MIN_OPERATIONS_PER_THREAD = 60_000  # multiply-adds that amortize waking a thread

# A kernel inherits any option that is not set here from the caller that first compiles it.
_KERNEL_OPTIONS = {
    "nogil": True,
    "_nrt": False,
    "error_model": "numpy",
    "fastmath": False,
    "forceinline": False,
    "no_cfunc_wrapper": True,
}


def kernel[Function: Callable[..., object]](function: Function, **options: Any) -> Function:
    """Return `function` as a kernel, which is compiled on first use and cached on disk.

    A kernel cannot allocate: its caller passes every array. That lets reference counting be switched off, which
    otherwise makes a loop over short rows ten times slower.
    """
    dispatcher: Any = numba.njit(pipeline_class=KernelCompiler, **_KERNEL_OPTIONS | options)(function)  # type: ignore[call-overload]
    if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function unchanged
        dispatcher._cache = KernelCache(dispatcher)
    return dispatcher


def summing_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Return a kernel whose sums may be reordered for SIMD. The rounding error bounds hold for any order."""
    return kernel(function, fastmath={"reassoc", "contract"})


def finite_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Return a kernel that assumes no NaN, so that min and max use SIMD. An error bound must check for NaN itself."""
    return kernel(function, fastmath={"nnan", "nsz"})


def inline_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Return a helper that is inlined into the kernels that call it."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    return InlineDispatcher(function, targetoptions={"nopython": True, "error_model": "numpy"})  # type: ignore[return-value]


def overload[Function: Callable[..., object]](
    function: Callable[..., object], **options: Any
) -> Callable[[Function], Function]:
    """Return Numba's `overload` decorator, extended so that the kernel cache depends on the implementation."""

    def register(implementation: Function) -> Function:
        OVERLOADS[function] = (implementation, options)
        extending.overload(function, **options)(implementation)
        return implementation

    return register


def count_threads(operation_count: int) -> int:
    """Return the number of threads that `operation_count` multiply-adds keep busy."""
    return min(THREAD_COUNT, operation_count // _MIN_OPERATIONS_PER_THREAD) or 1


def run_in_parallel[Result](
    function: Callable[..., Result], item_count: int, operation_count: int, *arguments: object
) -> list[Result]:
    """Return `function(start, stop, *arguments)` for consecutive ranges that cover `range(item_count)`.

    `operation_count`, the total number of multiply-adds, determines the number of ranges and threads.
    """
    if operation_count < 2 * _MIN_OPERATIONS_PER_THREAD:
        return [function(0, item_count, *arguments)]
    range_count = min(item_count, count_threads(operation_count))
    offsets = [item_count * index // range_count for index in range(range_count + 1)]
    calls = [partial(function, start, stop, *arguments) for start, stop in pairwise(offsets)]
    submitted = [(call, _get_thread_pool().submit(call)) for call in calls[1:]]
    # On a busy machine, a range that no worker has started finishes sooner in the calling thread.
    return [calls[0](), *(call() if future.cancel() else future.result() for call, future in submitted)]


def run_in_background[Result](function: Callable[..., Result], *arguments: object) -> Callable[[], Result]:
    """Start `function` in another thread, if there is one, and return a function that waits for its result."""
    if THREAD_COUNT > 1:
        return _get_thread_pool().submit(function, *arguments).result
    result = function(*arguments)
    return lambda: result


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(THREAD_COUNT - 1, 1), thread_name_prefix="grapery")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)
