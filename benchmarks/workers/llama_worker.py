"""llama.cpp in F16 or Q8_0, through llama-cpp-python's low-level batch API.

Only time inside `llama_decode` counts, the draft model's prefill included. Sampling, lookup and this
file's Python are left out, so the figure is a little better than any program on llama.cpp could get.
"""

import ctypes
import time
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from gguf_writer import converted
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from numpy.typing import NDArray
from protocol import SCORE, Job, Result, Setup, Span, Tokens, serve, surprise_of

Logits = NDArray[np.float32]


class _Model:
    """A context whose slots each follow one text."""

    def __init__(self, folder: str, setup: Setup) -> None:
        path = converted(Path(folder), Path(setup.cache), bool(setup.quantize))
        weights = llama.llama_model_default_params()
        weights.n_gpu_layers = 0
        if not (model := llama.llama_model_load_from_file(bytes(path), weights)):
            raise RuntimeError(f"llama.cpp cannot load {path}.")
        params = llama.llama_context_default_params()
        params.n_ctx = params.n_batch = setup.max_batch_size * setup.max_length
        params.n_seq_max = setup.max_batch_size
        params.n_threads = params.n_threads_batch = setup.threads
        params.kv_unified = True  # otherwise drafts of unequal length are split into several passes
        self._context = llama.llama_init_from_model(model, params)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(params.n_batch, 0, 1)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._prefilled: dict[tuple[int, ...], Any] = {}
        self._read: dict[int, int] = {}
        self.spans: list[Span] = []

    def clear(self) -> None:
        llama.llama_memory_clear(self._memory, False)
        self._read = {}

    def forget_after(self, slot: int, length: int) -> None:
        if self._read.get(slot, 0) > length:
            llama.llama_memory_seq_rm(self._memory, slot, length, -1)
            self._read[slot] = length

    def prefill(self, prompts: list[Tokens]) -> None:
        """Reads all but each prompt's last token. It is not timed, so it is done only once."""
        keys = [tuple(prompt[:-1]) for prompt in prompts]
        for key in keys:
            if key and key not in self._prefilled:
                self.clear()
                self.read({0: (list(key), 1)})
                state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self._context, 0))()
                llama.llama_state_seq_get_data(self._context, state, len(state), 0)
                self._prefilled[key] = state
        self.clear()
        for slot, key in enumerate(keys):
            state = self._prefilled.get(key)
            if state and not llama.llama_state_seq_set_data(self._context, state, len(state), slot):
                raise RuntimeError("llama.cpp cannot restore a prompt.")
            self._read[slot] = len(key)

    def read(self, texts: dict[int, tuple[Tokens, int]]) -> dict[int, Logits]:
        """One pass over what is new in each slot's text; the logits after its last so many tokens."""
        batch, size = self._batch, 0
        for slot, (text, wanted) in texts.items():
            for position in range(self._read.get(slot, 0), len(text)):
                batch.token[size], batch.pos[size] = text[position], position
                batch.n_seq_id[size], batch.seq_id[size][0] = 1, slot
                batch.logits[size] = position >= len(text) - wanted
                size += 1
            self._read[slot] = len(text)
        batch.n_tokens = size
        started = time.monotonic()
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        pointer = llama.llama_get_logits(self._context)
        self.spans.append((started, time.monotonic()))
        ends = np.cumsum([wanted for _, wanted in texts.values()])
        logits = np.ctypeslib.as_array(pointer, (ends[-1], self._vocab_size))
        return dict(zip(texts, np.split(logits, ends[:-1]), strict=True))


class LlamaCpp:
    def __init__(self, setup: Setup) -> None:
        llama.llama_backend_init()
        self.target, self.draft = _Model(setup.target, setup), _Model(setup.draft, setup)

    def _propose(self, job: Job, texts: dict[int, Tokens], depths: dict[int, int]) -> dict[int, Tokens]:
        drafts: dict[int, Tokens] = {slot: [] for slot in texts}
        active = [slot for slot in texts if depths[slot]]
        if job.mode == "lookup":
            find = LlamaPromptLookupDecoding.find_candidate_pred_tokens
            return drafts | {slot: find(np.array(texts[slot]), 3, depths[slot]).tolist() for slot in active}
        while active:
            for slot, (row,) in self.draft.read({s: (texts[s] + drafts[s], 1) for s in active}).items():
                if is_sure := 1 / np.exp(row - row.max()).sum() >= job.setting["confidence"]:
                    drafts[slot].append(int(row.argmax()))
                if not is_sure or len(drafts[slot]) == depths[slot]:
                    active.remove(slot)
        return drafts

    def _surprise(self, prompt: Tokens) -> float:
        self.target.clear()
        return surprise_of(self.target.read({0: (prompt, len(prompt))})[0], prompt)

    def __call__(self, job: Job) -> Result:
        if job.mode == SCORE:
            return Result([], 0, [], sum(map(self._surprise, job.prompts)))
        self.target.prefill(job.prompts if job.max_tokens > 1 else [])
        self.draft.clear()
        self.target.spans = self.draft.spans = []
        outputs: list[Tokens] = [[] for _ in job.prompts]
        while left := {slot: n for slot, output in enumerate(outputs) if (n := job.max_tokens - len(output))}:
            texts = {slot: job.prompts[slot] + outputs[slot] for slot in left}
            drafts = self._propose(
                job, texts, {s: min(job.setting.get("depth", 0), left[s] - 1) for s in left}
            )
            logits = self.target.read({s: (texts[s] + drafts[s], 1 + len(drafts[s])) for s in left})
            for slot, draft in drafts.items():
                picks = logits[slot].argmax(-1).tolist()
                accepted = next((i for i, token in enumerate(draft) if token != picks[i]), len(draft))
                outputs[slot] += picks[: accepted + 1]
                for model in (self.target, self.draft):
                    model.forget_after(slot, len(texts[slot]) + accepted)
        return Result(outputs, len(outputs) * job.max_tokens, self.target.spans)


if __name__ == "__main__":
    serve(LlamaCpp)
