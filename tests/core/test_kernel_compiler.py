import numpy as np
import pytest

from grapery.core.jit import finite_kernel, inline_kernel, kernel


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("grapery.core.kernel_cache._find_cache_directory", lambda: tmp_path)


def sum_lagged_entries(values):
    """`first` has one assignment, which only one iteration reaches. `current` has one, which outlives its block."""
    total = previous = 0.0
    for index in range(values.size):
        current = values[index]
        if index == 0:
            first = current
        else:
            total += previous * current + first
        previous = current
        if total > 20:
            break
    return total


def test_variables_carry_over_between_iterations():
    compiled = kernel(sum_lagged_entries)
    for values in np.random.default_rng(0).integers(-3, 5, (20, 12)).astype(float):
        assert compiled(values) == sum_lagged_entries(values)


@inline_kernel
def compute_maximum(left, right=0):
    return max(left, right)


def test_helper_takes_keywords_defaults_and_calls_from_python():
    assert kernel(lambda x: (compute_maximum(x), compute_maximum(right=2.5, left=x)))(-1) == (0, 2.5)
    assert compute_maximum(3, 4) == 4


@inline_kernel
def is_nan(value):
    return value != value


@finite_kernel
def is_nan_assuming_finite(value):
    return is_nan(value)


def test_fastmath_flags_reach_a_helper_only_from_its_own_caller():
    compare = kernel(lambda value: (is_nan(value), is_nan_assuming_finite(0.0), is_nan(value)))
    assert compare(np.nan) == (True, False, True)
    assert "fcmp uno" not in is_nan_assuming_finite.inspect_llvm(is_nan_assuming_finite.signatures[0])


def test_kernel_does_not_inherit_fastmath_flags():
    strict = kernel(lambda value: value != value)
    assert not finite_kernel(lambda value: strict(value))(0.0)
    assert strict(np.nan)
