"""What `specrl export` knows of an engine."""

from collections.abc import Callable
from typing import NamedTuple

from specrl.export.pair import Pair
from specrl.export.static_settings import Static

Rendered = tuple[str, list[str]]  # the configuration, and notes on using it


class Format(NamedTuple):
    express: Callable[[Static, Pair], Static]  # the nearest setting that the engine has
    render: Callable[[Static, Pair], Rendered]  # raises InputError for a pair that the engine cannot serve
    methods: tuple[str, ...] | None  # the drafters, lookup aside, that we can name in it; None for all
    batch_1_only: bool = False
