"""Writes the files of this folder. It was run once, at commit 41ee8d0; never run it with later code."""

import json
import tempfile
from pathlib import Path

import numpy as np

import grapery as gy

HERE = Path(__file__).parent
OBSERVATIONS = [[0.0, 0.1, -0.05, 0.2], [0.3, -0.4, 0.1, -0.6], [-1.0, 0.5, 0.02, 0.0]]
NEURAL = {"seed": 0, "network": [4], "buffer_size": 256, "batches": 2, "batch_size": 16, "value_period": 16}

transitions = np.array([[[0.7, 0.2, 0.1], [0.5, 0, 0]], [[0, 0.6, 0.4], [1, 0, 0]], [[0, 0, 1], [0, 0, 1]]])
by_pair = gy.MDP(
    transitions,
    [[1, 4], [3, np.inf], [0, 0]],
    0.9,
    terminal=[2],
    initial=[0.75, 0.25, 0],
    termination=[[0, 0.5], [0, 0], [0, 0]],
    states=[("new", 0), ("worn", 1), ("gone", 2)],
    actions=["run", "mend"],
    minimize=True,
)
by_outcome = gy.load("FrozenLake-v1", 0.95)
soft = gy.solve(by_pair, gy.SoftValueIteration(0.5)).policy
log = gy.collect(by_pair, "uniform", 6, seed=0)
linear = gy.learn("CartPole-v1", steps=500, seed=0, features=gy.Fourier(1)).soft_policy
with tempfile.TemporaryDirectory() as scratch:
    neural = gy.learn("CartPole-v1", steps=320, checkpoint=scratch, **NEURAL).policy
    Path(HERE, "checkpoint.npz").write_bytes(Path(scratch, "checkpoint.npz").read_bytes())
    gy.sweep({"verb": "solve", "problems": ["forest"]}, scratch, workers=1)
    Path(HERE, "run.npz").write_bytes(next(Path(scratch, "runs").iterdir()).read_bytes())

things = {
    "model_by_pair": by_pair,
    "model_by_outcome": by_outcome,
    "policy": soft,
    "timed_policy": gy.solve(by_outcome, horizon=4).policy,
    "log": log,
    "linear_policy": linear,
    "neural_policy": neural,
}
for name, thing in things.items():
    gy.save(thing, HERE / f"{name}.npz")

expected = {
    "model_by_pair": gy.solve(by_pair, tolerance=1e-10).values.tolist(),
    "model_by_outcome": gy.solve(by_outcome, tolerance=1e-10).values.tolist(),
    "policy": soft.probabilities.tolist(),
    "timed_policy": things["timed_policy"].actions.tolist(),
    "observations": OBSERVATIONS,
    "linear_policy": [linear.scores(observation).tolist() for observation in OBSERVATIONS],
    "neural_policy": [neural.scores(observation).tolist() for observation in OBSERVATIONS],
    "run": gy.solve(gy.load("forest")).value,
}
Path(HERE, "expected.json").write_text(json.dumps(expected) + "\n")
