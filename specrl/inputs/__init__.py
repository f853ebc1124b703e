"""Readers for prompt and arrival files."""
