"""Recordings: where each drafter's guesses match a generation.

They contain no text, and suit any controller.
"""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from specrl.engine.core.arrays import Bools, Floats, Ints
from specrl.engine.core.ngram import MAX_MATCH, trace_lookup
from specrl.engine.costs.model import Costs
from specrl.engine.errors import InputError
from specrl.engine.storage import checked_about, open_arrays, save_arrays

FORMAT_VERSION = 3
UNKNOWN = -1  # the main drafter was never asked at this position
AFTER_MISS = 4  # confidences kept of a draft after its first miss
WHOLE_DRAFT = 16  # signals kept of a whole draft: the largest --max-depth
_DRAFT_ARRAYS = ("draft_run", "draft_signals")
_ARRAYS = ("hits", "confidence", "after_miss", "target_confidence", "lookup_match", "lookup_run")
ModelPair = tuple[str | None, str | None]  # the names of the target and the drafter


def new_file_in(folder: Path) -> Path:
    """A new recordings path. Names sort by time, and never collide between writers."""
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    return folder / f"recordings-{stamp}-{uuid.uuid4().hex[:8]}.safetensors"


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("recordings*.safetensors"))


def model_pair(about: dict[str, Any]) -> ModelPair:
    return about.get("target"), about.get("draft")


def model_pairs_in(folder: Path) -> set[ModelPair]:
    pairs = set()
    for file in _files_in(folder):
        with open_arrays(file, "recordings", FORMAT_VERSION) as (header, _):
            pairs.add(model_pair(checked_about(header["about"])))
    return pairs


@dataclass(eq=False)
class Recording:
    """One request. Arrays have an entry for each output token."""

    prompt_tokens: int
    temperature: float
    hits: Ints  # 1 if the main drafter, given the true prefix, picks this token; 0; or UNKNOWN
    confidence: Floats  # the main drafter's, in its pick; 0 if unknown
    after_miss: Floats  # [tokens, AFTER_MISS]: its confidences as it follows a wrong pick; 0 if unknown
    target_confidence: Floats
    lookup_match: Ints
    lookup_run: Ints  # how many tokens from here on lookup guesses right
    arrival: float | None = None  # seconds, for real traffic
    slo_ttft: float | None = None
    slo_tpot: float | None = None
    max_tokens: int | None = None  # the request's cap, which a controller sees; version 1 did not keep it
    # For a drafter whose guess at a position depends on where its draft began: the draft from each position.
    draft_run: Ints | None = None  # how many of its tokens are right
    draft_signals: Floats | None = None  # [tokens, WHOLE_DRAFT]; 0 past its end
    forced: Bools | None = None  # whether a grammar allowed no other token; None without one

    def __len__(self) -> int:
        return len(self.hits)

    def mark_forced(self, forced: Sequence[bool]) -> None:
        """Last, since those positions say nothing of the drafter."""
        if any(forced):
            self.forced = np.array(forced)
            self.hits[self.forced], self.confidence[self.forced] = UNKNOWN, 0

    @classmethod
    def of_text(cls, prompt: Sequence[int], output: Sequence[int], temperature: float) -> "Recording":
        """With lookup traced, and everything about the models still unknown."""
        length = len(output)
        return cls(
            len(prompt),
            temperature,
            np.full(length, UNKNOWN, np.int8),
            np.zeros(length, np.float32),
            np.zeros((length, AFTER_MISS), np.float32),
            np.zeros(length, np.float32),
            *trace_lookup(prompt, output),
        )


@dataclass
class RecordingSet:
    """The simulator's input: recordings, and the costs of the machine that made them."""

    recordings: list[Recording]
    costs: Costs
    about: dict[str, Any] = field(default_factory=dict)  # `Engine.describe()`

    def save(self, path: Path) -> None:
        facts = [
            {
                name: value
                for name, value in vars(recording).items()
                if name not in (*_ARRAYS, *_DRAFT_ARRAYS, "forced")
            }
            | {"length": len(recording)}
            for recording in self.recordings
        ]
        names = _ARRAYS + _DRAFT_ARRAYS * all(r.draft_run is not None for r in self.recordings)
        arrays = {name: np.concatenate([getattr(r, name) for r in self.recordings]) for name in names}
        if any(r.forced is not None for r in self.recordings):
            each = (np.zeros(len(r), bool) if r.forced is None else r.forced for r in self.recordings)
            arrays["forced"] = np.concatenate(list(each))
        header = {"requests": facts, "costs": self.costs.to_json(), "about": self.about}
        save_arrays(path, "recordings", FORMAT_VERSION, header, arrays)

    @classmethod
    def load(cls, path: Path) -> "RecordingSet":
        """One file, or every `recordings*.safetensors` in a folder, with the last one's costs."""
        if path.is_dir():
            parts = [cls.load(file) for file in _files_in(path)]
            if not parts:
                raise InputError(
                    f"{path} holds no recordings. "
                    "Name a folder from `specrl train` or `specrl serve --record`."
                )
            models = {model_pair(part.about) for part in parts}
            if len(models) > 1:
                raise InputError(
                    f"{path} mixes recordings of {len(models)} model pairs. Give each its own folder."
                )
            return cls([r for part in parts for r in part.recordings], parts[-1].costs, parts[-1].about)
        with open_arrays(path, "recordings", FORMAT_VERSION) as (header, arrays):
            lengths = [facts.pop("length") for facts in header["requests"]]
            names = _ARRAYS + _DRAFT_ARRAYS * ("draft_run" in arrays) + ("forced",) * ("forced" in arrays)
            if min(lengths) < 1 or any(len(arrays[name]) != sum(lengths) for name in names):
                raise ValueError("its lengths do not add up")
            if not (0 <= arrays["lookup_match"].min() <= arrays["lookup_match"].max() <= MAX_MATCH):
                raise ValueError("a lookup match is out of range")
            if min(arrays[name].min() for name in names if name.endswith("_run")) < 0:
                raise ValueError("a run of accepted tokens is negative")
            if not math.isfinite(sum(arrays[name].sum() for name in names)):
                raise ValueError("a confidence is not finite")
            pieces: dict[str, Any] = {name: np.split(arrays[name], np.cumsum(lengths)[:-1]) for name in names}
            recordings = [
                Recording(**facts, **{name: pieces[name][index] for name in names})
                for index, facts in enumerate(header["requests"])
            ]
            return cls(recordings, Costs.from_json(header["costs"]), checked_about(header["about"]))
