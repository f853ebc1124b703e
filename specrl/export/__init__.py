"""Writing a trained policy, and turning one into another engine's settings."""
