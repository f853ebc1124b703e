"""EAGLE-3, DFlash and DSpark, on the checkpoints and reference drafts in samples/heads."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from specrl.engine.control.ledger import MAIN
from specrl.engine.control.plan import Plan, trim
from specrl.engine.control.rules import OFF, Rule, Setting
from specrl.engine.errors import InputError
from specrl.engine.recordings import RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.twin import Machine, Twin, replay_request
from specrl.kernels.gpu.backend import TritonBackend
from specrl.kernels.reference import Backend
from tests.tiny import GraphBackend, Scripted, all_pages_are_free, build_model, open_tiny, run, save_model
from tests.toy_language import prose

SAMPLES = Path(__file__).parents[1] / "samples" / "heads"
REFERENCE = json.loads((SAMPLES / "reference.json").read_text())
TARGET, TRAINED = str(SAMPLES / "target"), ("eagle3", "dflash", "dspark")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKENDS = {
    "cpu": lambda: None,
    "reference": lambda: Backend(torch.device("cpu"), torch.float32),
    "graphs": GraphBackend,
}
DEEP = Rule({1: Setting(4)})
each_head = pytest.mark.parametrize("head", TRAINED)


def engine_with(head, backend=None, **settings):
    return open_tiny(
        TARGET, str(SAMPLES / head), backend, **{"max_depth": 4, "max_model_len": 400} | settings
    )


def requests_of(count, length=20, noise=0.1, **params):
    rng = np.random.default_rng(1)
    return [
        Request(
            prose(rng, length + index, noise), SamplingParams(**{"max_tokens": 32, "seed": index} | params)
        )
        for index in range(count)
    ]


def first_drafts(engine, prompts):
    ids = [engine.submit(Request(prompt)) for prompt in prompts]
    engine.fill()
    drafts = engine._peek()
    engine.reset()
    return [drafts[request_id] for request_id in ids]


def assert_drafts_as_the_reference(engine, name, chosen=slice(None)):
    drafts = first_drafts(engine, REFERENCE["prompts"][chosen])
    for draft, wanted in zip(drafts, REFERENCE["drafts"][name][chosen], strict=True):
        assert draft.tokens.tolist() == wanted["tokens"]
        if "confidence" in wanted:
            assert draft.signals == pytest.approx(wanted["confidence"], abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("head", REFERENCE["drafts"])
def test_a_head_drafts_what_speculators_does(head, backend):
    assert_drafts_as_the_reference(engine_with(head, BACKENDS[backend]()), head)


@pytest.mark.parametrize("head", ["eagle3", "dspark-gated"])
def test_the_triton_kernels_draft_the_same(head):
    engine = engine_with(head, TritonBackend(DEVICE, torch.float32), kv_cache_tokens=512, max_batch_size=2)
    engine.warm_up()
    assert_drafts_as_the_reference(engine, head, slice(5, 7))


def as_its_authors_save_it(head, folder):
    given, weights = (
        json.loads((SAMPLES / head / "config.json").read_text()),
        load_file(SAMPLES / head / "model.safetensors"),
    )
    block = {"mask_token_id": 255, "target_layer_ids": [0, 1, 2]}
    own = {
        "eagle3": {
            "architectures": ["LlamaForCausalLM"],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
        },
        "dflash": {"architectures": ["DFlashDraftModel"], "dflash_config": block, "num_target_layers": 4},
        "dspark": {"architectures": ["Qwen3DSparkModel"], "confidence_head_with_markov": True, **block},
    }[head]
    kept = {key: given[key] for key in ("draft_vocab_size", "block_size") if key in given}
    (folder / "config.json").write_text(json.dumps(given["transformer_layer_config"] | kept | own))
    if head == "eagle3":
        weights = {n.replace("layers.0.", "midlayer."): w for n, w in weights.items() if "embed" not in n}
    save_file(weights, folder / "model.safetensors")
    return folder


@each_head
def test_its_authors_format_drafts_the_same(head, tmp_path):
    assert_drafts_as_the_reference(engine_with(as_its_authors_save_it(head, tmp_path)), head)


def test_a_blocks_window_and_causality_follow_its_configuration(tmp_path):
    path = as_its_authors_save_it("dspark", tmp_path) / "config.json"
    saved = json.loads(path.read_text())

    def confidences(**changes):
        path.write_text(json.dumps(saved | changes))
        drafts = first_drafts(engine_with(tmp_path), REFERENCE["prompts"][-3:])
        return np.concatenate([draft.signals for draft in drafts]).tolist()

    whole, windowed = confidences(), confidences(use_swa=True, swa_window_size=2)
    assert windowed != pytest.approx(whole, abs=1e-4)
    assert confidences(use_swa=True, swa_window_size=400) == pytest.approx(whole, abs=1e-5)
    assert confidences(swa_window_size=2) == confidences(is_causal=False) == whole
    assert confidences(is_causal=True) != pytest.approx(whole, abs=1e-4)


@each_head
@pytest.mark.parametrize("backend", ["cpu", "graphs"])
def test_no_plan_changes_the_text(head, backend):
    engine, rng = engine_with(head, BACKENDS[backend](), kv_cache_tokens=176), np.random.default_rng(0)
    requests = [
        *requests_of(3, max_tokens=80),  # together they outgrow the cache
        *requests_of(2, 40, temperature=1.5, top_p=0.95),
        *requests_of(1, temperature=0.7, repetition_penalty=1.5, logit_bias={70: 3}),
        Request([70], SamplingParams(20)),
    ]

    def anything(seen):
        size = len(seen)
        plan = Plan(rng.integers(5, size=size), rng.integers(2, size=size), rng.random(size) / 2)
        return replace(plan, worths=np.ones(size) if rng.random() < 0.3 else None, prefill_budget=7)

    outputs, records = run(engine, requests, Scripted(anything))
    assert [o.token_ids for o in outputs] == [o.token_ids for o in run(engine_with(head), requests)[0]]
    assert engine.preemptions and sum(record.accepted.sum() for record in records) > 20
    assert all_pages_are_free(engine)


@each_head
@pytest.mark.parametrize("temperature", [0, 1])
def test_trained_heads_hit_over_half_of_their_first_tokens(head, temperature):
    _, records = run(engine_with(head), requests_of(8, temperature=temperature), DEEP)
    assert np.concatenate([(record.accepted > 0)[record.used > 0] for record in records]).mean() > 0.5


@each_head
@pytest.mark.parametrize("event", ["cached prefix", "preemption", "pause", "chunks"])
def test_a_draft_is_the_same_whatever_came_before(head, event):
    """On noisy text, where a feature that is missing or stale would show."""
    (request,) = requests_of(1, 50, noise=0.5, temperature=2)

    def drafts(engine, disturb):
        found = {}
        engine.submit(request)
        for step in range(1000):
            if not engine.num_requests:
                return found
            depth = 0 if disturb and event == "pause" and step < 12 else 4
            if disturb and event == "preemption" and step == 6:
                engine.scheduler.preempt_newest()
            plan = Scripted(lambda _, depth=depth: Plan.of_depths([depth]))
            plan.idle_plan = replace(
                Plan.of_depths(()), prefill_budget=11 if disturb and event == "chunks" else 64
            )
            record = engine.advance(plan)
            if record.signals is not None and record.drafted[0] == 4:
                found[int(record.first_positions[0])] = [*record.signals[0], record.accepted[0]]

    disturbed = engine_with(head)
    disturbed.share_prompts(event == "cached prefix")
    run(disturbed, [request if event == "cached prefix" else requests_of(2, 60)[1]])
    found, wanted = drafts(disturbed, True), drafts(engine_with(head), False)
    shared = found.keys() & wanted.keys()
    assert len(shared) > 3 and disturbed.preemptions == (event == "preemption")
    for position in shared:
        assert found[position] == pytest.approx(wanted[position], abs=1e-4)


@each_head
def test_the_twin_replays_a_head_step_by_step(head, tmp_path):
    engine, requests = engine_with(head), requests_of(3, noise=0.3, temperature=1.3)
    costs = engine.profile(0.2)
    RecordingSet(list(engine.record(requests).values()), costs).save(tmp_path / "recordings.safetensors")
    recorded = RecordingSet.load(tmp_path)
    assert recorded.costs.draft.block == {"eagle3": 0, "dflash": 4, "dspark": 5}[head]
    twin = Twin(Machine.of(recorded, 32, 4))
    replays = [replace(replay_request(r), params=SamplingParams(32)) for r in recorded.recordings]
    live, replayed = run(engine, requests, DEEP, fill=True)[1], run(twin, replays, DEEP, False, True)[1]
    assert [record.accepted.tolist() for record in replayed] == [record.accepted.tolist() for record in live]
    assert [r.observation.draft_lag.tolist() for r in replayed[1:]] == [
        r.observation.draft_lag.tolist() for r in live[1:]
    ]
    shallow, deep = (recorded.costs.drafting_seconds(np.array([50]), np.array([depth])) for depth in (1, 4))
    assert (shallow == deep) == (head != "eagle3")


@each_head
def test_a_head_whose_cache_is_full_says_so_and_holds_nothing_in_vain(head):
    engine, shared = engine_with(head, kv_cache_tokens=320), requests_of(1, 130)[0]
    engine.prepare_to_serve()
    run(engine, [shared])
    _, records = run(engine, [shared] * 4, DEEP, fill=True)
    first = records[0]
    assert (first.observation.outlook.room[MAIN] > 0).tolist() == [True, True, False, False]
    assert first.drafted.tolist() == [4, 4, 0, 0]


def test_a_head_that_names_llama_for_every_target_is_taken(tmp_path):
    folder = shutil.copytree(SAMPLES / "dflash", tmp_path / "head")
    settings = json.loads((folder / "config.json").read_text())
    settings["speculators_config"]["verifier"]["architectures"] = ["LlamaForCausalLM"]
    (folder / "config.json").write_text(json.dumps(settings))
    assert_drafts_as_the_reference(engine_with(folder), "dflash")


def test_dsparks_confidence_decides_the_trim():
    engine, trimming = engine_with("dspark"), Rule({1: Setting(4, trim=True)})
    prompts = REFERENCE["prompts"]
    for prompt in prompts:
        engine.submit(Request(prompt))
    engine.fill()
    record = engine.advance(trimming)
    confidence = np.array([draft["confidence"] for draft in REFERENCE["drafts"]["dspark"]])
    assert record.signals == pytest.approx(confidence, abs=1e-4)
    survival = record.observation.chances.survival(np.zeros(len(prompts), int), 0, confidence)
    assert (
        record.used.tolist()
        == trim(survival, record.drafted, np.ones(len(prompts)), record.observation).tolist()
    )
    assert len(set(record.used.tolist())) > 2


def test_the_target_hands_out_nothing_unless_asked():
    plain, tapped = open_tiny(TARGET, "ngram"), engine_with("eagle3")
    assert plain.target.model._listener is None
    texts = [run(engine, requests_of(2, logprobs=1), OFF)[0] for engine in (plain, tapped)]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "hidden size is 64, not 48"),
        ({"hidden_size": 48, "vocab_size": 300}, "vocabulary size is 300"),
        ({"hidden_size": 48}, r"has 2 layers, and the head reads \[1, 2, 3\]"),
        ({"hidden_size": 48, "num_hidden_layers": 4, "model_type": "llama"}, "architecture is"),
        ({"model_type": "phi3"}, "Heads can read"),
    ],
)
def test_a_head_for_another_target_is_refused(tmp_path, changes, cause):
    other = save_model(build_model(**{"model_type": "qwen3"} | changes), tmp_path)
    with pytest.raises(InputError, match=cause):
        open_tiny(other, str(SAMPLES / "dflash"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("extra", "no place for the tensor conv"),
        ("missing", "lacks the tensor fc"),
        ("pickle", "safetensors"),
        ("kind", "is a peagle head"),
        ("ids", "d2t .* points outside"),
    ],
)
def test_a_head_that_cannot_run_says_why(tmp_path, damage, cause):
    folder = shutil.copytree(SAMPLES / "eagle3", tmp_path / "head")
    file, config = folder / "model.safetensors", folder / "config.json"
    weights = {
        name: w.clone() for name, w in load_file(file).items() if damage != "missing" or name != "fc.weight"
    }
    if damage == "ids":
        weights["d2t"] += 1000
    save_file(weights | ({"conv.weight": torch.ones(1)} if damage == "extra" else {}), file)
    if damage == "pickle":
        file.rename(folder / "pytorch_model.bin")
    if damage == "kind":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"speculators_model_type": "peagle"}))
    with pytest.raises(InputError, match=cause):
        engine_with(folder)
