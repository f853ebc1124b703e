"""Learned draft depths for speculative decoding."""
