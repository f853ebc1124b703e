"""Engines on the tiny models."""

import pytest

from tests.tiny import open_tiny


@pytest.fixture(scope="module")
def own_draft(tiny_target):
    """With the target as its own draft, step boundaries are known."""
    return open_tiny(tiny_target, tiny_target)


@pytest.fixture(scope="module")
def pair(tiny_target, tiny_draft):
    return open_tiny(tiny_target, tiny_draft)
