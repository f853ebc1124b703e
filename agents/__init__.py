"""Learning and judging depth policies."""
