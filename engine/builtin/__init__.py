"""The built-in engine: its step, cache pages, sampling, verification and output."""
