"""GRAPE's targets inside your own PyTorch loop: learn one policy's values from another's episodes."""

import torch

import grapery as gy

ALPHA, LAM, DISCOUNT = 0.8, 0.5, 0.9
MODEL = gy.load("nchain", states=6, discount=DISCOUNT)
POLICY = torch.tensor([0.3, 0.7]).expand(MODEL.n_states, 2)


def learn(rounds=150):
    """V [S] and the advantages [S, A]."""
    network = torch.nn.Embedding.from_pretrained(torch.zeros(POLICY.shape), freeze=False)
    optimiser = torch.optim.Adam(network.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, rounds)
    for seed in range(rounds):
        log = gy.collect(MODEL, "uniform", episodes=100, horizon=10, seed=seed)
        state, after, action = (torch.tensor(column).long() for column in (log.state, log.next_state, log.action))
        with torch.no_grad():
            target = gy.targets.grape(
                q=network(state), q_next=network(after), pi=POLICY[state], pi_next=POLICY[after], action=action,
                reward=log.reward, behavior_prob=log.behavior_prob, terminated=log.terminated, truncated=log.truncated,
                discount=DISCOUNT, alpha=ALPHA, lam=LAM,
            )  # fmt: skip
        for _ in range(5):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(network(state).gather(1, action[:, None])[:, 0], target).backward()
            optimiser.step()
        schedule.step()
    table = network.weight.detach()  # V + A / (1 - alpha)
    values = (POLICY * table).sum(1)
    return values.numpy(), ((1 - ALPHA) * (table - values[:, None])).numpy()


if __name__ == "__main__":
    print("learned", learn()[0].round(3))
    print("exact  ", gy.evaluate(MODEL, POLICY.numpy()).values.round(3))
