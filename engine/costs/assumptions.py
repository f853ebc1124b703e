"""The assumptions of a simulation, as sentences by topic. They are kept in `about`, so a run saves them."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

Topic = Literal["costs", "texts", "acceptance", "load"]


def assuming(about: Mapping[str, Any], topic: Topic, *sentences: str) -> dict[str, Any]:
    """A copy of `about` in which `sentences` replace the assumptions on `topic`."""
    return {**about, "assumed": {**about.get("assumed", {}), topic: list(sentences)}}


def assumed(about: Mapping[str, Any], *topics: Topic) -> list[str]:
    """The assumptions on `topics`, or on all topics if none is given."""
    by_topic = about.get("assumed", {})
    return [sentence for topic in topics or get_args(Topic) for sentence in by_topic.get(topic, ())]
