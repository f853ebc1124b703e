"""What a simulation takes for granted. It rides in `about`, so that a run's files keep it too."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

Topic = Literal["costs", "texts", "acceptance", "load"]


def assuming(about: Mapping[str, Any], topic: Topic, *sentences: str) -> dict[str, Any]:
    """They replace what was assumed of that topic before."""
    return {**about, "assumed": {**about.get("assumed", {}), topic: list(sentences)}}


def assumed(about: Mapping[str, Any], *topics: Topic) -> list[str]:
    """Of every topic, unless some are named."""
    by_topic = about.get("assumed", {})
    return [sentence for topic in topics or get_args(Topic) for sentence in by_topic.get(topic, ())]
