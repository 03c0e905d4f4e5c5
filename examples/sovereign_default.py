"""Equilibrium bond prices in Arellano's (2008) model of sovereign default.

A bond's price depends on its probability of repayment, and repayment depends on prices. Prices affect only the rewards,
so every iteration shares one model's transitions and starts from the previous solution.

python examples/sovereign_default.py
"""

import numpy as np

import grapery as gy

INCOME_CHAIN = gy.shocks.tauchen(11, persistence=0.945, sigma=0.025)
INCOME = np.exp(INCOME_CHAIN.values)
ASSETS = np.linspace(-0.4, 0.4, 81)
NO_DEBT, DEFAULT = ASSETS.size // 2, ASSETS.size  # indices; the one after ASSETS stands for being in default
DISCOUNT, REENTRY_PROBABILITY, RISK_FREE_RATE = 0.953, 0.282, 0.017


def step(s, a, w):
    return {"income": w.income, "assets": np.where((a.assets == DEFAULT) & w.reenters, NO_DEBT, a.assets)}, 0.0


def compute_utility(consumption):
    return np.where(consumption > 0, -1 / np.maximum(consumption, 1e-12), -np.inf)


def solve_equilibrium(max_iterations=100):
    """Return the bond prices [income, next assets]."""
    country = gy.MDP.from_equations(
        step,
        states={"income": INCOME_CHAIN.values, "assets": range(DEFAULT + 1)},
        actions={"assets": range(DEFAULT + 1)},
        shocks={
            "income": INCOME_CHAIN.after("income"),
            "reenters": ([True, False], [REENTRY_PROBABILITY, 1 - REENTRY_PROBABILITY]),
        },
        discount=DISCOUNT,
    )
    rewards = np.full((*country.shape, country.n_actions), -np.inf)
    rewards[..., DEFAULT] = compute_utility(np.minimum(INCOME, 0.969 * INCOME.mean()))[:, None]
    cash = INCOME[:, None] + ASSETS

    repays, solution = np.ones(cash.shape, bool), None
    for _ in range(max_iterations):
        prices = INCOME_CHAIN.matrix @ repays / (1 + RISK_FREE_RATE)
        rewards[:, :DEFAULT, :DEFAULT] = compute_utility(cash[..., None] - (prices * ASSETS)[:, None])
        solution = gy.solve(country.with_rewards(rewards.reshape(-1, country.n_actions)), start=solution)
        previous, repays = repays, solution.policy.actions.reshape(country.shape)[:, :DEFAULT] != DEFAULT
        if (repays == previous).all():
            return prices
    raise RuntimeError(f"prices did not converge in max_iterations={max_iterations}")


if __name__ == "__main__":
    prices = solve_equilibrium()[INCOME.size // 2, [30, 35, NO_DEBT]]
    print("At mean income, bonds for debts of 0.1, 0.05 and 0 cost", prices.round(2))
