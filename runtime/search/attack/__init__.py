"""Looks for counterexamples: by sampling, and by projected gradient descent or, without a `Net`, local search."""

from propc.runtime.search.attack.rounds import Attack

__all__ = ["Attack"]
