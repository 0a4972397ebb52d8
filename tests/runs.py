"""Running an algorithm across a save and a restore."""

import jax

import jaxvars as jv
from tests.helpers import KEY, mirrored


class Run:
    """A step on some replicas, which is saved and restored halfway through each call."""

    def __init__(self, replicas, folder):
        self.replicas, self.strategy, self._folder = replicas, mirrored(replicas), folder

    def __call__(self, step, batch, steps, creator=None, pad=False):
        """Each step's result on replica 0, and the state after each."""
        strategy = self.strategy

        def train(batch):
            return strategy.local_results(strategy.run(step, strategy.distribute_batch(batch)))[0]

        if pad:
            batch, mask = strategy.pad_batch(batch)
            batch = (*batch, mask)
        t = jv.transform(jv.with_creator(train, creator) if creator else train)
        state, apply, results, states = t.init(KEY, batch), jax.jit(t.apply), [], []
        self.first, self.compiled = state, apply.lower(state, batch).compile()
        for number in range(steps):
            if number == steps // 2:
                jv.checkpoint.save(self._folder, state)
                state = jv.checkpoint.restore(self._folder, self.first)
            result, state = jax.block_until_ready(self.compiled(state, batch))
            results.append(result)
            states.append(state)
        return results, states
