"""EAGLE-3, DFlash and DSpark, on the checkpoints and reference drafts in samples/heads."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from specrl.engine.core import acceptance
from specrl.engine.core.plan import Plan
from specrl.engine.core.sequences import MAIN
from specrl.engine.core.settings import Setting
from specrl.engine.drafters.heads.checkpoint import HeadCheckpoint
from specrl.engine.errors import InputError
from specrl.engine.models.checkpoints import Checkpoint
from specrl.engine.policy.rules import OFF, Rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.engine.requests import Request, SamplingParams
from specrl.envs.simulator.engine import Simulator
from specrl.envs.simulator.machine import Machine, replay_request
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
        TARGET,
        str(SAMPLES / head),
        backend,
        **{"max_depth": 4, "max_model_len": 400, "dtype": "float32"} | settings,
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
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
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
        return replace(plan, weights=np.ones(size) if rng.random() < 0.3 else None, prefill_budget=7)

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
                engine._preempt()
            plan = Scripted(lambda _, depth=depth: Plan.of_depths([depth]))
            plan.idle_plan = replace(
                Plan.of_depths(()), prefill_budget=11 if disturb and event == "chunks" else 64
            )
            record = engine.advance(plan)
            if record.has_signals and record.drafted[0] == 4:
                found[int(record.first_positions[0])] = [*record.signals[0, :4], record.accepted[0]]

    disturbed = engine_with(head)
    disturbed.share_prompts(event == "cached prefix")
    run(disturbed, [request if event == "cached prefix" else requests_of(2, 60)[1]])
    found, wanted = drafts(disturbed, True), drafts(engine_with(head), False)
    shared = found.keys() & wanted.keys()
    assert len(shared) > 3 and disturbed.preemptions == (event == "preemption")
    for position in shared:
        assert found[position] == pytest.approx(wanted[position], abs=1e-4)


@each_head
def test_the_simulator_replays_a_head_step_by_step(head, tmp_path):
    engine, requests = engine_with(head), requests_of(3, noise=0.3, temperature=1.3)
    costs = engine.profile(0.2)
    RecordingSet(list(engine.record(requests).values()), costs).save(tmp_path / "recordings.safetensors")
    recorded = RecordingSet.load(tmp_path)
    assert recorded.costs.draft.block == {"eagle3": 0, "dflash": 4, "dspark": 5}[head]
    simulator = Simulator(Machine.of(recorded, 32, 4))
    replays = [replace(replay_request(r), params=SamplingParams(32)) for r in recorded.recordings]
    live, replayed = run(engine, requests, DEEP, fill=True)[1], run(simulator, replays, DEEP, False, True)[1]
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
    assert (first.observation.main_room > 0).tolist() == [True, True, False, False]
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
    assert record.signals[:, :4] == pytest.approx(confidence, abs=1e-4)
    survival = acceptance.survival(engine.priors.acceptance, np.zeros(len(prompts), int), MAIN, confidence)
    assert record.arrays.sequences["survival"][:, :4] == pytest.approx(survival, abs=1e-3)
    # The trim also charges each token for its attention.
    seen, is_kept = record.observation, np.arange(4) < record.used[:, None]
    gains = survival - seen.arrays.batch[0].rate * engine.priors.costs.target.per_pair * seen.context[:, None]
    assert gains[is_kept].min() > gains[~is_kept].max() - 1e-3
    assert len(set(record.used.tolist())) > 2


def test_the_target_hands_out_nothing_unless_asked():
    plain, tapped = open_tiny(TARGET, "ngram", dtype="float32"), engine_with("eagle3")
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


def altered(head, folder, settings=(), tensors=()):
    """In its authors' format. A tensor given as None is left out."""
    config, file = as_its_authors_save_it(head, folder) / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(settings)))
    weights = load_file(file) | dict(tensors)
    save_file({name: weight.clone() for name, weight in weights.items() if weight is not None}, file)
    return folder


LAYERS = "eagle_aux_hidden_state_layer_ids"
BLOCK = {"mask_token_id": 255, "target_layer_ids": [0, 1, 2]}


@pytest.mark.parametrize(
    ("settings", "inputs"),
    [
        ({}, (2, 6, 9)),
        ({"eagle_config": {LAYERS: [1, 5, 8]}}, (2, 6, 9)),
        ({"eagle_config": {LAYERS: [0, 3, 11]}}, (1, 4, 12)),
        ({"eagle_config": {LAYERS: [2, 6, 9]}}, (2, 6, 9)),
        ({"eagle_config": {LAYERS: [8, 10, 12]}}, (8, 10, 12)),
        ({LAYERS: [1, 5, 8]}, (1, 5, 8)),
    ],
)
def test_eagle3s_layer_ids_mean_what_their_writer_meant(tmp_path, settings, inputs):
    target = Checkpoint("deep", build_model(hidden_size=48, num_hidden_layers=12).config, True)
    folder = altered("eagle3", tmp_path, {"eagle_config": None} | settings)
    assert HeadCheckpoint.open(str(folder), target).taps == inputs


@pytest.mark.parametrize(
    ("head", "settings", "cause"),
    [
        ("dflash", {"dflash_config": {"mask_token_id": 255}}, "has no target_layer_ids"),
        ("dspark", {"target_layer_ids": []}, "has no target_layer_ids"),
        ("dspark", {"target_layer_ids": [0, 1]}, r"fc.weight has the shape \[48, 144\]"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "EAGLE-3 .* use_aux_hidden_state"),
        ("eagle3", {"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step = 4"),
        ("eagle3", {"logit_scale": 0.5}, "logit_scale"),
        ("eagle3", {"hidden_act": "gelu"}, "hidden_act"),
        ("eagle3", {"model_type": "gemma3_text"}, "model_type"),
        ("eagle3", {"num_key_value_heads": 4}, "k_proj.weight has the shape"),
        ("eagle3", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("dflash", {"is_neox_style": False}, "is_neox_style"),
        ("dflash", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("dflash", {"dflash_config": BLOCK | {"attention_value_scale": 0.6}}, "attention_value_scale"),
        ("dflash", {"dflash_config": BLOCK | {"projector_type": "domino"}}, "domino"),
        ("dflash", {"dflash_config": BLOCK | {"new_trick": 2}}, "new_trick"),
        ("dflash", {"use_swa": True}, "no sliding_window"),
        ("dflash", {"enable_confidence_head": True}, "lacks the tensor confidence_head"),
        ("dspark", {"markov_head_type": "gated"}, "lacks the tensor markov_head.gate_proj"),
    ],
)
def test_a_setting_that_a_head_cannot_honour_is_named(tmp_path, head, settings, cause):
    with pytest.raises(InputError, match=cause):
        engine_with(altered(head, tmp_path, settings))


@pytest.mark.parametrize(
    ("head", "tensors", "cause"),
    [
        ("eagle3", {"conv.weight": torch.ones(1)}, "no place for the tensor conv"),
        ("eagle3", {"fc.weight": None}, "variant of EAGLE-3 .* lacks the tensor fc"),
        ("eagle3", {"d2t": None}, "lacks the tensor d2t"),
        ("eagle3", {"lm_head.weight": None}, "lacks the tensor lm_head"),
        ("eagle3", {"d2t": torch.full((64,), 1000)}, "d2t points outside"),
        ("eagle3", {"norm.weight": torch.ones(8)}, "norm.weight has the shape"),
        ("eagle3", {"fc.weight": torch.ones(48, 144).to(torch.float8_e4m3fn)}, "fc.weight as F8_E4M3"),
        ("dflash", {"mask_embedding": torch.ones(48)}, "no place for the tensor mask_embedding"),
        ("dflash", {"layers.0.self_attn.k_norm.weight": None}, "lacks the tensor .*k_norm"),
        ("dspark", {"markov_head.markov_w2.weight": None}, "lacks the tensor markov_head.markov_w2"),
    ],
)
def test_a_tensor_that_does_not_fit_a_head_is_named(tmp_path, head, tensors, cause):
    with pytest.raises(InputError, match=cause):
        engine_with(altered(head, tmp_path, tensors=tensors))


def test_a_heads_placeholders_and_neutral_settings_change_nothing(tmp_path):
    settings = {"logit_scale": 1.0, "dflash_config": BLOCK | {"num_anchors": 512, "new_trick": False}}
    tensors = {"mask_embedding": torch.zeros(48), "rotary_emb.inv_freq": torch.ones(8)}
    assert_drafts_as_the_reference(engine_with(altered("dflash", tmp_path, settings, tensors)), "dflash")


def test_dsparks_bonus_anchor_drafts_nothing(tmp_path):
    assert engine_with(altered("dspark", tmp_path, {"dspark_bonus_anchor": True})).drafter._model.depth == 4


@pytest.mark.parametrize("file", ["mask_embedding.pt", "hf_quant_config.json"])
def test_a_file_that_would_change_a_head_is_named(tmp_path, file):
    (altered("dflash", tmp_path) / file).write_text("{}")
    with pytest.raises(InputError, match=file):
        engine_with(tmp_path)


def test_a_pickled_head_is_refused(tmp_path):
    (altered("eagle3", tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickle"):
        engine_with(tmp_path)


ONE_LAYER = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("settings", "file", "kind"),
    [
        (ONE_LAYER, "model.safetensors", "EAGLE-1 or EAGLE-2"),
        (ONE_LAYER, "pytorch_model.bin", "EAGLE-1 or EAGLE-2"),
        ({"architectures": ["LlamaForCausalLMEagle"]}, "pytorch_model.bin", "EAGLE-1 or EAGLE-2"),
        ({"speculators_model_type": "peagle"}, "model.safetensors", "P-EAGLE"),
        ({"architectures": ["PEagleDraftModel"], "draft_vocab_size": 64}, "model.safetensors", "P-EAGLE"),
        ({"medusa_num_heads": 2}, "medusa_lm_head.pt", "Medusa"),
        ({"model_type": "mlp_speculator"}, "model.safetensors", "MLP speculator"),
    ],
)
def test_other_kinds_of_head_are_named(tmp_path, settings, file, kind):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    save_file({"fc.weight": torch.ones(48, 96)}, tmp_path / file)
    with pytest.raises(InputError, match=f"of the kind {kind}"):
        engine_with(tmp_path)
