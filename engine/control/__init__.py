"""Controllers and what they see. Nothing here imports torch."""
