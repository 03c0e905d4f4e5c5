import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import grapery as gy


def load_example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_car_rental():
    solution = load_example("car_rental")["solve"]()
    # From an independent solve with untruncated Poisson tails.
    assert solution.value_of((0, 0)) == pytest.approx(421.414063, abs=2e-6)
    assert solution.value_of((20, 20)) == pytest.approx(636.989607, abs=2e-6)
    assert (solution.policy[20, 0], solution.policy[0, 20]) == (5, -4)


def test_engine_replacement():
    engines = load_example("engine_replacement")
    mileage, v = np.arange(90), np.zeros(90)
    for _ in range(5000):  # relative value iteration, since a constant does not change the choices
        continuation = 0.9999 * v[np.minimum(mileage[:, None] + [0, 1, 2], 89)] @ [0.35, 0.6, 0.05]
        q = np.column_stack([continuation - 0.0025 * mileage, np.full(90, continuation[0] - 10)])
        v = logsumexp(q, 1) - logsumexp(q[0])
    assert engines["solve"](10, 2.5).policy.probabilities == pytest.approx(softmax(q, 1), abs=1e-7)
    fits = [engines["estimate"](engines["simulate"](10, 2.5, seed=seed)) for seed in range(12)]
    assert max(fit.solves for fit in fits) <= 40
    z_scores = np.array([(fit.costs - [10, 2.5]) / fit.standard_errors for fit in fits])
    assert np.abs(z_scores).max() < 4 and np.sqrt((z_scores**2).mean(0)) == pytest.approx([1, 1], abs=0.5)


def test_torch_loop():
    pytest.importorskip("torch")
    loop = load_example("torch_loop")
    (values, advantages), exact = loop["learn"](), gy.evaluate(loop["MODEL"], loop["POLICY"].numpy())
    assert values == pytest.approx(exact.values, abs=0.03)
    assert advantages == pytest.approx(exact.advantages, abs=0.03)


@pytest.mark.parametrize(("penalty", "cost"), [(4, 4.73), (9, 6.84), (19, 8.89)])
def test_stock_has_zipkins_costs(penalty, cost):
    """Zipkin (2008), Poisson demand of mean 5 and a lead time of 4."""
    assert gy.solve(load_example("stock")["model"](4, penalty), average=True).gain == pytest.approx(cost, abs=0.005)


def test_savings_grow_with_risk():
    savings = load_example("savings")
    safe, risky = (savings["model"](points=120, incomes=5, risk=risk) for risk in (1e-9, 0.2))
    # With no risk and 0.97 * 1.02 < 1, a household with nothing eats its income of 1, whose log is 0.
    assert gy.solve(safe).values[:5] == pytest.approx(0, abs=1e-6)
    assert savings["compute_mean_wealth"](risky) > 1 > savings["compute_mean_wealth"](safe)


def test_sovereign_default_prices_equal_the_repayment_probabilities_that_they_induce():
    example = load_example("sovereign_default")
    prices = example["solve_equilibrium"]()
    chain, income, assets = example["INCOME_CHAIN"].matrix, example["INCOME"], example["ASSETS"]
    utility = example["compute_utility"]((income[:, None] + assets)[..., None] - (prices * assets)[:, None])
    v, v_default = np.zeros(prices.shape), np.zeros(income.size)
    for _ in range(600):  # value iteration, with repayment and default as two functions
        v_repay = (utility + 0.953 * (chain @ v)[:, None]).max(2)
        continuation = chain @ (0.282 * v[:, 40] + 0.718 * v_default)
        v_default = -1 / np.minimum(income, 0.969 * income.mean()) + 0.953 * continuation
        v = np.maximum(v_repay, v_default[:, None])
    assert prices == pytest.approx(chain @ (v_repay >= v_default[:, None]) / 1.017)
    assert prices[5, 30] < 0.5 < prices[5, 35]
