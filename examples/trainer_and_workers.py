"""A trainer hands fresh weights to its rollout workers, and they hand back episodes.

    python examples/trainer_and_workers.py

The policy is a softmax over actions, trained by REINFORCE to pick the largest of a state's
features. The example needs NumPy alone, and starts a server of its own.
"""

import multiprocessing

import numpy as np
from numpy.typing import NDArray

import tensord
from tensord_server import Server

WORKERS = 3
STEPS = 60
EPISODES = 512  # By each worker, for each step.
ACTIONS = 8
LEARNING_RATE = 10.0
PATIENCE_S = 60.0


def probabilities(states: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    scores = states @ weights
    odds: NDArray[np.float64] = np.exp(scores - scores.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return odds


def work(store: tensord.Store, number: int) -> None:
    """Plays each version of the policy as it appears."""
    random = np.random.default_rng(number)
    policy = None
    while True:
        store.wait("policy", after=policy.revision if policy else 0, timeout=PATIENCE_S)
        policy = store.fetch_all("policy", since=policy)
        if policy.attrs["step"] == str(STEPS):
            return
        states = random.normal(size=(EPISODES, ACTIONS))
        actions = random.multinomial(1, probabilities(states, policy["weights"]))
        rewards = actions.argmax(axis=1) == states.argmax(axis=1)
        episodes = {"states": states, "actions": actions, "rewards": rewards}
        store.publish(f"episodes/{number}", episodes, ttl=PATIENCE_S)


def train(store: tensord.Store) -> None:
    weights = np.zeros((ACTIONS, ACTIONS))
    revision = store.publish("policy", {"weights": weights}, attrs={"step": "0"})
    for step in range(1, STEPS + 1):
        batches = []
        for number in range(WORKERS):
            # Revisions order all of a store's changes, so these episodes followed that policy.
            store.wait(f"episodes/{number}", after=revision, timeout=PATIENCE_S)
            batches.append(store.fetch_all(f"episodes/{number}"))
        states, actions, rewards = (
            np.concatenate([batch[key] for batch in batches])
            for key in ("states", "actions", "rewards")
        )
        advantages = (rewards - rewards.mean())[:, None]
        gradient = states.T @ (advantages * (actions - probabilities(states, weights)))
        weights += LEARNING_RATE * gradient / len(states)
        revision = store.publish(
            "policy", {"weights": weights}, attrs={"step": str(step)}, if_revision=revision
        )
        if step == 1 or step % 10 == 0:
            print(f"step {step}: mean reward {rewards.mean():.2f}")


def main() -> None:
    with Server({"cpu": "64MiB"}) as server, tensord.connect(server.address) as store:
        context = multiprocessing.get_context("spawn")
        workers = [
            context.Process(target=work, args=(store, number), daemon=True)
            for number in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        train(store)
        for worker in workers:
            worker.join()


if __name__ == "__main__":
    main()
