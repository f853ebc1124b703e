"""Training policies with PPO, and tuning the rules that they are compared with."""
