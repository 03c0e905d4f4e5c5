"""The Gauss-Seidel preconditioned system against dense algebra."""

import numpy as np
import pytest

from grapery.linalg.gauss_seidel import GaussSeidelSystem
from grapery.linalg.sparse import wrap_csr_arrays

STATE_COUNT = 30
DISCOUNT = 0.97


def draw_rows(seed):
    """Return rows of 0 to 13 unsorted entries, with repeated columns and self-loops, and their dense matrix."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(14, size=STATE_COUNT)
    states = np.repeat(np.arange(STATE_COUNT), lengths)
    columns = rng.integers(STATE_COUNT, size=states.size)
    data = rng.random(states.size)
    data /= np.bincount(states, data)[states]
    matrix = np.zeros((STATE_COUNT, STATE_COUNT))
    np.add.at(matrix, (states, columns), data)
    return wrap_csr_arrays(np.append(0, lengths.cumsum()), columns, data), matrix


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_preconditioned_system_matches_its_definition(seed, deflate):
    rows, chain = draw_rows(seed)
    matrix = np.eye(STATE_COUNT) - DISCOUNT * chain
    left = np.linalg.inv(np.tril(matrix))
    right = np.linalg.inv(np.triu(matrix) / matrix.diagonal()[:, None])
    deflated = matrix + deflate * DISCOUNT / STATE_COUNT
    y = np.random.default_rng(seed).normal(size=STATE_COUNT)
    product = np.empty(STATE_COUNT)

    system = GaussSeidelSystem(rows, DISCOUNT, deflate)
    system.apply(y, product)

    assert product == pytest.approx(left @ deflated @ right @ y)
    assert system.precondition_residual(y) == pytest.approx(left @ y)
    assert system.recover_solution(y.copy()) == pytest.approx(right @ y)
