"""Grammars: valid text, the same under every controller, and forced tokens for free."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import transformers

from specrl.engine.builtin.grammars import Compiler
from specrl.engine.core.ngram import FORCED
from specrl.engine.core.plan import Plan
from specrl.engine.core.sequences import LOOKUP, MAIN
from specrl.engine.core.settings import Setting
from specrl.engine.errors import InputError
from specrl.engine.policy.auto import auto
from specrl.engine.policy.rules import PLANNER, Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.engine.structured import MAX_GRAMMAR_CHARS, GrammarError
from specrl.engine.structured import StructuredOutputsParams as Structure
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
from tests.engine.test_heads import SAMPLES
from tests.engine.test_mtp import TARGET as HYBRID
from tests.engine.traffic import texts
from tests.stand_in import StandIn
from tests.tiny import GraphBackend, Scripted, all_pages_are_free, open_tiny, run
from tests.tiny_chat import PERSON, chat_pair

DATE = r"(19|20)\d\d-[01][0-9] and then [a-f]{3,8}"
CHECKS = {
    Structure(json=PERSON): lambda text: jsonschema.validate(json.loads(text), PERSON) is None,
    Structure(regex=DATE): lambda text: re.fullmatch(DATE, text),
    Structure(choice=["yes", 'né "so"', "yes, surely"]): lambda text: (
        text in ("yes", 'né "so"', "yes, surely")
    ),
    Structure(grammar='root ::= "(" [ab] ("+" [ab])? ")"'): lambda text: re.fullmatch(
        r"\([ab](\+[ab])?\)", text
    ),
    Structure(grammar='start: "x=" N\nN: /[1-9]{2}/'): lambda text: re.fullmatch("x=[1-9]{2}", text),
    None: lambda text: True,
}
DEEP, CUT = Rule({1: Setting(4)}), Rule({1: Setting(6, 0.3, True, lookup_from=2, lookup_depth=6)})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return chat_pair(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def engine(folders):
    return open_tiny(*folders)


def mixed_requests(max_tokens=100, **params):
    return [
        Request(
            [5, 6, 7 + seed],
            SamplingParams(max_tokens, temperature=heat, seed=seed, structured_outputs=one, **params),
        )
        for seed, one in enumerate(CHECKS)
        for heat in (0, 1.0)
    ]


def any_plan(seed):
    rng = np.random.default_rng(seed)
    return Scripted(
        lambda seen: Plan(
            rng.integers(9, size=len(seen)),
            rng.choice([MAIN, LOOKUP], len(seen)),
            rng.choice([0, 0.3], len(seen)),
            rng.uniform(0, 3, len(seen)) if rng.random() < 0.3 else None,
        )
    )


@pytest.mark.parametrize("params", [{}, {"top_p": 0.8, "presence_penalty": 1.0, "logit_bias": {40: 9}}])
def test_text_is_valid_and_the_same_under_every_controller(engine, params):
    requests = mixed_requests(**params)
    plain = texts(engine, requests)
    for request, (_, text, reason) in zip(requests, plain, strict=True):
        if grammar := request.params.structured_outputs:
            assert reason == "stop" and CHECKS[grammar](text), text
    for controller in (DEEP, CUT, auto(), any_plan(0)):
        assert texts(engine, requests, controller) == plain


@pytest.mark.parametrize("backend", [lambda: None, GraphBackend], ids=["cpu", "graphs"])
def test_preemption_changes_no_text(engine, folders, backend):
    cramped, requests = open_tiny(*folders, backend(), kv_cache_tokens=160), mixed_requests()
    assert texts(cramped, requests, any_plan(1)) == texts(engine, requests)
    assert all_pages_are_free(cramped)


@pytest.mark.parametrize("draft", ["eagle3", "dflash", "dspark", "mtp", "suffix", "ngram"])
def test_every_drafter_gives_plain_text(draft, tmp_path):
    target = shutil.copytree(HYBRID if draft == "mtp" else SAMPLES / "target", tmp_path / "target")
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(200)
    tokenizer.save_pretrained(target)
    name = str(SAMPLES / draft) if (SAMPLES / draft).exists() else draft
    engine, requests = open_tiny(str(target), name, max_depth=4, max_model_len=200), mixed_requests(40)[:4]
    plain = texts(engine, requests)
    assert re.fullmatch(DATE, plain[2][1])
    for controller in (DEEP, CUT, PLANNER):
        assert texts(engine, requests, controller) == plain
    assert sum(record.accepted.sum() for record in run(engine, requests, PLANNER)[1]) > 20


def test_masks_cross_to_a_device_and_back(engine, folders, monkeypatch):
    monkeypatch.setattr("specrl.engine.models.graphs.BUCKETS", (4, 16))
    monkeypatch.setattr("specrl.engine.models.graphs.WIDE_BUCKETS", ())
    device, requests = StandIn(), mixed_requests(16)[1:3]
    with device.installed(monkeypatch):
        on_device = open_tiny(
            *folders, device.backend(), max_batch_size=2, max_model_len=64, kv_cache_tokens=256
        )
        drafted = texts(on_device, requests, CUT)
    assert drafted == texts(engine, requests)


def test_forced_tokens_are_sure_and_take_no_round(engine):
    wanted = "given_name, age_in_years and crimson"
    request, passes = (
        Request([5], SamplingParams(structured_outputs=Structure(choice=[wanted]))),
        engine.drafter.runner.passes,
    )
    (output,), records = run(engine, [request], PLANNER)
    assert output.token_ids[:-1] == engine.tokenizer.encode(wanted)
    assert engine.drafter.runner.passes == passes and len(records) <= len(output.token_ids) / 4
    first = records[0]
    assert first.accepted[0] == first.used[0] == engine.max_depth and first.signals[0, 0] == FORCED


def test_recordings_keep_forced_tokens_and_the_simulator_drafts_them(engine, tmp_path):
    recorded = engine.record(mixed_requests()[:1] + mixed_requests(8)[-1:])
    RecordingSet([recorded[0], recorded[1]], engine.priors.costs, {}).save(tmp_path / "new.safetensors")
    for path in (
        tmp_path / "new.safetensors",
        Path(__file__).parents[1] / "samples/v3/recordings.safetensors",
    ):
        loaded = RecordingSet.load(path)
        person, free = loaded.recordings
        assert 0.3 < person.forced.mean() < 1 and not free.forced.any()

        def steps(recording, loaded=loaded):
            return len(
                run(Simulator(Machine.of(loaded, 1, 8)), [replay_request(recording)], DEEP, texts=False)[1]
            )

        assert steps(person) < steps(replace(person, forced=None, hits=person.hits.clip(0)))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"json": "{"}, "JSON object"),
        ({"json": {"type": "thing"}}, "thing"),
        ({"json": {"not": {"type": "string"}}}, "not"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json": {"$ref": "http://localhost/other.json"}}, "other.json"),
        ({"json": {"description": "x" * MAX_GRAMMAR_CHARS}}, "characters"),
        ({"regex": "(a"}, "regex"),
        ({"grammar": "start: missing"}, "missing"),
        ({"regex": r"(\w{1,900} ?){1,900}" * 9}, "lexer"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"json": {"$ref": "#"}}, "no text"),
        ({"choice": []}, "one or more"),
        ({"choice": ["a"], "regex": "a"}, "exactly one"),
        ({}, "exactly one"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grammar_is_refused_with_its_cause(engine, given, cause):
    with pytest.raises(GrammarError, match=cause):
        engine.submit(Request([5], SamplingParams(structured_outputs=Structure(**given))))
    assert not engine.num_requests


@pytest.mark.parametrize(
    "choices", [["a<think>b"], ["<|end|> c"], [""], ["é\x7f😀"], [f"w{n}" for n in range(3000)]], ids=len
)
def test_any_choice_is_spelled_out(engine, choices):
    ((_, text, reason),) = texts(
        engine, [Request([5], SamplingParams(structured_outputs=Structure(choice=choices)))], DEEP
    )
    assert text in choices and reason == "stop"


def test_a_grammar_that_cannot_go_on_ends_the_text_as_cut_short(engine):
    grammar = Structure(regex="a<thi(n)k>b")  # llguidance forces the added token, and then refuses it
    requests = [Request([5], SamplingParams(structured_outputs=grammar))]
    ((tokens, text, reason),) = plain = texts(engine, requests)
    assert (text, reason) == ("a<think>b", "stop") or (reason == "length" and len(tokens) < 9)
    assert texts(engine, requests, DEEP) == texts(engine, requests, PLANNER) == plain


def test_a_grammar_needs_an_end(tiny_target):
    with pytest.raises(InputError, match="ignore_eos cannot"):
        SamplingParams(ignore_eos=True, structured_outputs=Structure(regex="a"))
    with pytest.raises(InputError, match="end token"):
        open_tiny(tiny_target, "ngram").check(
            Request([5], SamplingParams(structured_outputs=Structure(regex="a")))
        )


def test_a_rejected_drafts_mask_is_not_used_for_the_text_that_replaces_it(engine):
    """Both texts are in the same terminal at the same depth, and llguidance's cache compares no more."""
    grammar = Structure(grammar='start: ("a" N "x" | "b" N "y")+\nN: /[0-9]+/')
    encode = partial(engine.tokenizer.encode, add_special_tokens=False)
    parse = Compiler(engine.tokenizer, 0).parse(grammar, 0)
    for text in ("a1", "b1", "b1ya1", "b1yb1", "a1xb1", "a1xa1"):
        allowed = [end for end in "xy" if parse.allows(np.array(encode(text)), *encode(end))]
        assert allowed == ["x" if text.endswith("a1") else "y"], text
