"""Gymnasium environments. Importing this package registers them."""

import gymnasium

# Measured latency differs from run to run, whatever the seed.
gymnasium.register("specrl/Live-v0", "specrl.envs.env:live_env", nondeterministic=True)
gymnasium.register("specrl/Twin-v0", "specrl.envs.env:twin_env")
