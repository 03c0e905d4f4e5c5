"""Each strategy of the chain solver, checked by its residual or a closed form."""

from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse as sp
from linalg.chain_builders import (
    build_grid_walk,
    build_nearly_decomposable_chain,
    build_random_chain,
    build_random_walk,
    draw_vector,
)

from grapery.linalg import linear_solver
from grapery.linalg.linear_solver import ChainSolver, make_reusable_solver
from grapery.linalg.sparse import wrap_scipy_matrix


@pytest.mark.parametrize(
    ("matrix", "discount", "strategy"),
    [
        (build_random_chain(3000), 0.999, "sweeps"),
        (0.999 * build_random_chain(3000), 1.0, "krylov"),
        (sp.block_diag([build_random_chain(3000), build_random_chain(3000, seed=1)]), 0.999, "krylov"),
        (build_grid_walk(80), 0.9, "krylov"),
        (build_grid_walk(50), 0.99999, "factors"),
        (build_random_walk(500), 0.99999, "factors"),
    ],
    ids=["fast", "terminating", "two classes", "discounted grid", "grid", "line"],
)
def test_solver_selects_the_strategy_that_suits_the_chain(matrix, discount, strategy, monkeypatch):
    bicgstab = Mock(wraps=linear_solver.solve_bicgstab)
    monkeypatch.setattr(linear_solver, "solve_bicgstab", bicgstab)
    solver = ChainSolver(discount, discount < 1)
    b = draw_vector(matrix.shape[0])
    x = solver.solve(wrap_scipy_matrix(matrix), b, 1e-8)
    assert np.abs(b + discount * matrix @ x - x).max() <= 2e-8
    assert ("factors" if solver.uses_factorization else "krylov" if bicgstab.called else "sweeps") == strategy


@pytest.mark.parametrize(
    "matrix",
    [build_random_chain(30), build_random_chain(2500), build_grid_walk(30), build_nearly_decomposable_chain(3000, 300)],
    ids=range(4),
)
@pytest.mark.parametrize("left", [False, True])
def test_left_and_right_solves_meet_the_target(matrix, left):
    b = np.ones(matrix.shape[0])
    b[::2] += not left
    for x in (
        ChainSolver(0.9999, False, left=left).solve(wrap_scipy_matrix(matrix), b, 1e-9),
        make_reusable_solver(wrap_scipy_matrix(matrix), 0.9999, left)(b),
    ):
        assert np.abs(b + 0.9999 * (x @ matrix if left else matrix @ x) - x).max() <= 1e-8


@pytest.mark.parametrize("size", [50, 2000])
def test_nearly_decomposable_chain_takes_few_products(size, monkeypatch):
    products = []
    multiply = linear_solver.apply_system_matrix
    monkeypatch.setattr(
        linear_solver, "apply_system_matrix", lambda *arguments: products.append(1) or multiply(*arguments)
    )
    termination_probability = np.full(20_000, 1e-10)
    matrix = (1 - 1e-10) * build_nearly_decomposable_chain(20_000, size)
    b = np.random.default_rng(0).random(20_000)
    x = ChainSolver(1.0, False).solve(
        wrap_scipy_matrix(matrix), b, 1e-4, termination_probability=termination_probability
    )
    assert np.abs(b + matrix @ x - x).max() <= 2e-4 and len(products) < 250


def test_elimination_keeps_full_precision_for_a_very_long_episode():
    """Each of 200 coins in a row must come up heads, which takes 2^201 - 2 tosses."""
    matrix = (sp.eye_array(200, k=1) + sp.csr_array(np.eye(200)[np.zeros(200, int)])) / 2
    steps = make_reusable_solver(wrap_scipy_matrix(matrix), 1.0, termination_probability=np.eye(200)[-1] / 2)(
        np.ones(200)
    )
    assert steps[0] == pytest.approx(2.0**201 - 2, rel=1e-13)


@pytest.mark.parametrize("changed_row_count", [0, np.inf], ids=["hint wrong", "hint right"])
def test_exact_factors_are_not_reused_for_another_chain(changed_row_count):
    solver = ChainSolver(0.9, True, exact=True)
    b = draw_vector(20_000)
    for up_probability in (0.5, 0.5, 0.6, 0.3):
        matrix = build_random_walk(b.size, up_probability)
        x = solver.solve(wrap_scipy_matrix(matrix), b, 1e-12, changed_row_count=changed_row_count)
        assert np.abs(b + 0.9 * matrix @ x - x).max() <= 2e-12
    assert solver.has_exact_factors
