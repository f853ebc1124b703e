"""Gymnasium environments. Importing this package registers them."""

import gymnasium

# Measured latency differs from run to run, whatever the seed.
gymnasium.register("specrl/Live-v1", "specrl.environments:live_env", nondeterministic=True)
gymnasium.register("specrl/Twin-v1", "specrl.environments:simulated_env")
