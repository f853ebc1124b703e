"""Controllers side by side: runs in turns, their comparison, capacity, and the verdict."""
