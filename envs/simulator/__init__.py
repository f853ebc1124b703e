"""The simulator: an engine that replays recordings under a cost model."""
