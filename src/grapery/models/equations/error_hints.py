"""Hints that tell a user how to rewrite a function that fails on arrays, is not elementwise or is not finite."""

import ast
import itertools
import linecache
import re
import traceback
from types import TracebackType
from typing import NamedTuple

from grapery.core.user_functions import format_location, is_user_frame

_ELEMENTWISE_RULE = (
    "write it entry by entry, without sums, extremes, indexing or random draws across a variable's values"
)
ELEMENTWISE_HINT = (
    f"{_ELEMENTWISE_RULE}. Look up a NumPy array as table[s.x, s.y], compare with ==, and pass otypes=[float] to "
    "np.vectorize"
)
BOOLEAN_SUM_HINT = f"add Booleans as integers, as in 1 * x + y; otherwise {ELEMENTWISE_HINT}"
DIVISION_HINT = "handle a divisor of 0 with np.where"
NONFINITE_HINT = "return a finite number, check for a division by zero, or rule the action out with legal="
_PANDAS_HINT = (
    "look up each entry separately, as in np.vectorize(lambda x: series[x], otypes=[float])(s.x), since each variable "
    "is an array, which pandas cannot look up"
)
_SCALAR_REQUIRED = "truth value of an array|converted to Python scalars|to a scalar index|unhashable type|__round__"
_INTERNAL_ARRAY_TYPE = re.compile(r"[\w.]*ElementwiseArray")


class _Rule(NamedTuple):
    message_pattern: str
    operation_pattern: str  # matches all of the result of `_identify_operation`
    hint: str


# The first rule that matches applies, so specific operations come before the general case.
_RULES = [
    _Rule(_SCALAR_REQUIRED, "in", "write np.isin(s.x, [1, 2]) for `s.x in (1, 2)`"),
    _Rule(_SCALAR_REQUIRED, "min|max", "write np.minimum(x, y) for min(x, y), and np.maximum(x, y) for max(x, y)"),
    _Rule(_SCALAR_REQUIRED, "int|float|bool", "write x.astype(int) for int(x), and likewise for float and bool"),
    _Rule(_SCALAR_REQUIRED, "round", "write np.round(x) for round(x)"),
    _Rule("to a scalar index", r"\[\]", "write np.array(L)[s.x] to look up a list L"),
    _Rule("unhashable type", r"\[\]|.*\.get", "write np.vectorize(lambda x: D[x], otypes=[float])(s.x) for a dict D"),
    _Rule(
        "truth value of an array",
        ".*",
        "use np.where for `if`, & | ~ for and, or, not, np.minimum and np.maximum for min and max, and np.isin for in",
    ),
    _Rule(_SCALAR_REQUIRED, ".*", "use NumPy's functions, as in np.sqrt(s.x), s.x.astype(int) and np.array(L)[s.x]"),
    _Rule("read-only|non-broadcastable output", ".*", "write x = x + y or x = np.where(mask, y, x), for a new array"),
    _Rule("boolean index did not match", ".*", "use np.where(mask, new, old) instead of an assignment through a mask"),
    _Rule("too many indices", ".*", "look up table[1 * s.flag], because NumPy reads a Boolean index as a mask"),
    _Rule("inhomogeneous", ".*", "use np.minimum(x, y), np.maximum(x, y) or x + y instead of a list of variables"),
    _Rule("broadcast|same shape", ".*", _ELEMENTWISE_RULE),
    _Rule(
        "out of bounds|used as indices",
        ".*",
        "keep each index an integer and in range, as with np.clip, because illegal actions are computed too",
    ),
]


def find_hint(error: Exception) -> str | None:
    """Return the fix for an exception that array arguments typically cause, or None for any other exception."""
    if isinstance(error, TypeError) and "tuple indices" in str(error):
        return "variables are read with a dot, as in s.stock"
    *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
    if innermost_frame.f_globals.get("__name__", "").startswith("pandas."):
        is_missing_label = isinstance(error, KeyError) and isinstance(error.args[0], int | float | str)
        return None if is_missing_label else _PANDAS_HINT
    if not isinstance(error, ValueError | TypeError | IndexError):
        return None
    operation = _identify_operation(error)
    for rule in _RULES:
        if re.search(rule.message_pattern, str(error)) and re.fullmatch(rule.operation_pattern, operation):
            cause = _INTERNAL_ARRAY_TYPE.sub("numpy.ndarray", str(error).split(". ")[0].strip())
            return f"{rule.hint}. Each variable is an array on an axis of its own, and the error was: {cause}"
    return None


def format_error_location(error: Exception) -> str:
    """Return " at line N, `source`" for the innermost line of user code in the traceback, or empty text."""
    entry = _find_user_traceback(error)
    return "" if entry is None else f" at {format_location(entry.tb_frame.f_code, entry.tb_lineno)}"


def _find_user_traceback(error: Exception) -> TracebackType | None:
    """Return the innermost entry of the traceback that is in user code."""
    innermost, entry = None, error.__traceback__
    while entry is not None:
        innermost = entry if is_user_frame(entry.tb_frame) else innermost
        entry = entry.tb_next
    return innermost


def _identify_operation(error: Exception) -> str:
    """Return "in", "[]" or the called function's name for the user's expression that raised; otherwise empty text."""
    if (entry := _find_user_traceback(error)) is None:
        return ""
    code = entry.tb_frame.f_code
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), entry.tb_lasti // 2, None))
    if line is None or line != end_line:
        return ""
    source = linecache.getline(code.co_filename, line).encode()[column:end_column]  # columns count bytes
    try:
        expression = ast.parse(source, mode="eval").body
    except SyntaxError:
        return ""
    match expression:
        case ast.Compare(ops=[ast.In() | ast.NotIn()]):
            return "in"
        case ast.Subscript():
            return "[]"
        case ast.Call(func=function):
            return ast.unparse(function)
    return ""
