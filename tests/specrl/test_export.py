import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers
import typer
import yaml
from typer.testing import CliRunner

from specrl.cli.export import export
from specrl.engine.core.observation import Priors
from specrl.engine.core.settings import Setting
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.errors import InputError
from specrl.engine.policy.rules import Rule
from specrl.engine.policy.version1 import DepthActions
from specrl.export.engines import FORMATS, export_policy
from tests.serving import pinned_policy

HEADS = Path(__file__).parents[1] / "samples" / "heads"
TABLE = "num_speculative_tokens_per_batch_size"
LOADS = [1, 2, 4, 8]
TARGET, DRAFT = "/models/it's big", "org/small: $HOME"
RULES = {
    "fixed": ([Setting(2)] * 4, [1.5, 1.3, 1.1, 0.9]),
    "table": ([Setting(4), Setting(2), Setting(2), Setting()], [1.6, 1.3, 1.1, 1.0]),
    "confidence": ([Setting(6, min_confidence=0.4)] * 2 + [Setting()] * 2, [1.8, 1.3, 1.0, 1.0]),
    "lookup": ([Setting(lookup_from=2, lookup_depth=5)] * 4, [1.1, 1.1, 1.0, 1.0]),
}
GOOD_LOOKUP = ([Setting(lookup_from=3, lookup_depth=depth) for depth in (5, 5, 3, 3)], [4.0, 3.0, 3.0, 3.0])


@pytest.fixture
def save(tmp_path):
    def save(rules=RULES, policy_speedups=(2.0, 1.5, 1.2, 1.0), summary=None, depth_only=False, **about):
        results = {
            "loads": LOADS,
            "speedup": {"policy": policy_speedups} | {name: gains for name, (_, gains) in rules.items()},
            "rules": {n: Rule(dict(zip(LOADS, row, strict=True))).to_json() for n, (row, _) in rules.items()},
        }
        cost, path = PassCost((1, 2), (1.0, 1.1)), tmp_path / "policy.safetensors"
        about = {"target": TARGET, "draft": DRAFT} | about
        summary = {"twin": results} if summary is None else summary
        actions = DepthActions(depth_only=depth_only)
        pinned_policy(Priors(Costs(cost, cost)), about, 0, actions, summary=summary).save(path)
        return path

    return save


@pytest.fixture
def model(tmp_path):
    def model(name, **config):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return str(tmp_path / name)

    return model


@pytest.fixture
def unequal(model):
    return {"target": model("big", text_config={"vocab_size": 128}), "draft": model("small", vocab_size=100)}


def speculation(result):
    return json.loads(flags(result)["--speculative-config"])


def sglang_flags(result):
    prefix = "--speculative-"
    return {key.removeprefix(prefix): value for key, value in flags(result).items() if key.startswith(prefix)}


def tensorrt_fields(result):
    return yaml.safe_load(result.config)["speculative_config"]


def says(result, words):
    return any(words in note for note in result.notes)


def flags(result):
    words = shlex.split(result.config.splitlines()[-1])
    return dict(zip(words, [*words[1:], None], strict=True))


def test_vllm_gets_ranges_and_the_share_of_the_gain(save):
    result = export_policy(save(), "vllm")
    config = json.loads(flags(result)["--speculative-config"])
    assert flags(result)["serve"] == TARGET
    assert (config["model"], config["num_speculative_tokens"]) == (DRAFT, 4)
    assert config["num_speculative_tokens_per_batch_size"] == [[1, 1, 4], [2, 7, 2], [8, 1024, 0]]
    assert result.gain_kept == pytest.approx(((1.6 * 1.3 * 1.1) ** 0.25 - 1) / (3.6**0.25 - 1))


@pytest.mark.parametrize(
    ("engine", "depth_only"), [("vllm", False), ("vllm", True), ("sglang", False), ("sglang", True)]
)
def test_unequal_vocabularies_are_refused_where_they_cannot_be_served(save, unequal, engine, depth_only):
    with pytest.raises(InputError, match=r"128 and 100.*--to vllm-0\.32"):
        export_policy(save(depth_only=depth_only, **unequal), engine)


@pytest.mark.parametrize("depth_only", [False, True])
def test_vllm_0_32_is_told_to_map_unequal_vocabularies(save, unequal, depth_only):
    result = export_policy(save(depth_only=depth_only, **unequal), "vllm-0.32")
    assert speculation(result)["use_heterogeneous_vocab"] is True


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_unequal_vocabularies_do_not_matter_where_lookup_wins(save, unequal, engine):
    assert "ngram" in export_policy(save(RULES | {"lookup": GOOD_LOOKUP}, **unequal), engine).config


@pytest.mark.parametrize("engine", ["vllm", "vllm-0.32", "sglang", "transformers"])
def test_vocabularies_get_a_note_only_if_they_cannot_be_compared(save, model, engine):
    target = model("big", vocab_size=128)
    for draft_size, is_in_doubt in ((128, False), ("many", True)):
        result = export_policy(save(target=target, draft=model("small", vocab_size=draft_size)), engine)
        assert says(result, "vocab_size") == is_in_doubt
        assert "heterogeneous" not in " ".join([result.config, *result.notes])


def test_transformers_is_given_both_tokenizers_for_unequal_vocabularies(save, unequal):
    assert says(export_policy(save(**unequal), "transformers"), "assistant_model=assistant, tokenizer=")


@pytest.mark.parametrize("depth_only", [False, True])
@pytest.mark.parametrize(
    ("given", "cause", "lacks", "has"),
    [
        ({"method": "medusa"}, "medusa", "vllm", "vllm-0.32"),
        ({"method": "custom_class"}, "custom_class", "vllm", "vllm-0.32"),
        ({"method": "eagle3", "parallel_drafting": True}, "parallel_drafting", "vllm", "vllm-0.32"),
        ({"use_heterogeneous_vocab": True}, "use_heterogeneous_vocab", "vllm", "vllm-0.32"),
        ({"disable_padded_drafter_batch": False}, "disable_padded_drafter_batch", "vllm", "vllm-0.32"),
        ({"method": "dfly"}, "dfly", "vllm-0.32", "vllm"),
        ({"draft_enable_eplb": False}, "draft_enable_eplb", "vllm-0.32", "vllm"),
    ],
)
def test_what_one_vllm_lacks_is_sent_to_the_other(save, given, cause, lacks, has, depth_only):
    path = save(depth_only=depth_only, engine_args={"speculative_config": given})
    with pytest.raises(InputError, match=rf"{cause}.*--to {has}\.$"):
        export_policy(path, lacks)
    assert speculation(export_policy(path, has)).items() >= given.items()


@pytest.mark.parametrize("summary", [None, {"depth_by_batch_size": {"1": 2, "4": 1, "8": 0}}])
@pytest.mark.parametrize(
    ("engine", "about"),
    [
        ("vllm", {"draft": "suffix"}),
        ("vllm-0.32", {"draft": "suffix"}),
        ("vllm-0.32", {"draft_method": "medusa"}),
        ("vllm-0.32", {"draft_method": "eagle3", "engine_args": {"speculative_config.parallel_drafting": 1}}),
    ],
)
def test_vllms_drafters_that_a_table_would_kill_get_one_depth(save, engine, about, summary):
    config = speculation(export_policy(save(summary=summary, **about), engine))
    assert config["num_speculative_tokens"] == 2
    assert TABLE not in config


def test_vllms_depth_is_a_multiple_of_the_prediction_layers(save, model):
    target = model("big", num_nextn_predict_layers=3)
    path = save({"table": RULES["table"]}, target=target, draft=target, draft_method="mtp")
    result = export_policy(path, "vllm")
    assert speculation(result)["num_speculative_tokens"] == 3
    assert says(result, "no drafting")


def test_vllms_notes_say_where_a_setting_saves_less_than_was_simulated(save):
    table, lookup = export_policy(save(), "vllm"), export_policy(save({"lookup": GOOD_LOOKUP}), "vllm")
    assert says(table, "0.36 for a mixture of experts, and 0.32 for any model")
    assert [says(result, "saves only verification") for result in (table, lookup)] == [True, False]
    assert [says(result, "prompt_lookup_min saves nothing") for result in (table, lookup)] == [False, True]


@pytest.mark.parametrize(("method", "depth"), [("dflash", 2), ("dspark", 3)])
def test_a_head_is_not_asked_for_more_than_its_block(save, model, method, depth):
    path = save(draft=model("head", block_size=3), draft_method=method)
    assert speculation(export_policy(path, "vllm"))["num_speculative_tokens"] == depth


def test_vllm_runs_a_policy_that_needs_no_logits(save):
    path = save(depth_only=True)
    result = export_policy(path.parent, "vllm")
    assert str(path) in result.config
    assert "--scheduler-cls" in flags(result)


@pytest.mark.parametrize(
    ("about", "fields"),
    [
        ({}, {"decoding_type": "Draft_Target", "speculative_model": DRAFT}),
        ({"draft_method": "eagle3"}, {"decoding_type": "Eagle3", "speculative_model": DRAFT}),
        ({"draft_method": "dflash"}, {"decoding_type": "DFlash", "speculative_model": DRAFT}),
        ({"draft_method": "mtp", "draft": TARGET}, {"decoding_type": "MTP"}),
    ],
)
def test_tensorrt_1_3_gets_both_ends_of_each_range(save, about, fields):
    assert tensorrt_fields(export_policy(save(**about), "tensorrt-llm-1.3")) == fields | {
        "max_draft_len": 4,
        "draft_len_schedule": {1: 4, 2: 2, 7: 2, 8: 0, 65536: 0},
    }


def test_tensorrts_schedule_starts_at_its_deepest_and_keeps_its_tail(save):
    rising = {"table": ([Setting(2), Setting(3), Setting(1), Setting(1)], [1.6, 1.3, 1.1, 1.1])}
    result = export_policy(save(rising), "tensorrt-llm-1.3")
    assert tensorrt_fields(result)["draft_len_schedule"] == {1: 2, 3: 2, 4: 1, 65536: 1}
    assert "at most" in result.notes[0]


@pytest.mark.parametrize(
    ("about", "kind", "fields"),
    [
        ({}, "DraftTarget", {"speculative_model_dir": DRAFT, "max_draft_len": 4, "max_concurrency": 7}),
        ({"draft_method": "eagle3"}, "Eagle", {"speculative_model_dir": DRAFT, "max_draft_len": 4}),
        ({"draft_method": "mtp", "draft": TARGET}, "MTP", {"num_nextn_predict_layers": 4}),
    ],
)
def test_tensorrt_1_2_gets_one_depth_under_its_own_names(save, about, kind, fields):
    result = export_policy(save({"table": RULES["table"]}, **about), "tensorrt-llm")
    assert tensorrt_fields(result) == {"decoding_type": kind} | fields


@pytest.mark.parametrize("engine", ["tensorrt-llm", "tensorrt-llm-1.3"])
def test_tensorrts_lookup_is_private_and_has_one_depth_until_it_stops(save, engine):
    path = save(draft="ngram", summary={"depth_by_batch_size": {"1": 5, "4": 3, "16": 0}})
    assert tensorrt_fields(export_policy(path, engine)) == {
        "decoding_type": "NGram",
        "max_matching_ngram_size": 6,
        "is_public_pool": False,
        "max_draft_len": 5,
        "max_concurrency": 15,
    }


@pytest.mark.parametrize(
    ("config", "outputs"),
    [
        ({}, None),
        ({"eagle_aux_hidden_state_layer_ids": [3, 9]}, [2, 8]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [3, 9]}}, [3, 9]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}}, [1, 15, 28]),
    ],
)
def test_tensorrt_captures_the_layers_that_an_eagle3_head_names(save, model, config, outputs):
    pair = {"target": model("big", num_hidden_layers=32), "draft": model("head", **config)}
    result = export_policy(save(draft_method="eagle3", **pair), "tensorrt-llm")
    assert tensorrt_fields(result).get("eagle3_layers_to_capture") == outputs


def test_tensorrt_is_told_a_dflash_heads_layers_or_to_download_it(save, model):
    stated = {"target_layer_ids": [1, 9], "mask_token_id": 0}
    path = save(draft=model("head", dflash_config=stated), draft_method="dflash")
    assert tensorrt_fields(export_policy(path, "tensorrt-llm-1.3")).items() >= stated.items()
    assert says(export_policy(save(draft_method="dflash"), "tensorrt-llm-1.3"), "Download")


@pytest.mark.parametrize(
    ("engine", "about", "message"),
    [
        ("tensorrt-llm", {"draft_method": "dflash"}, "--to vllm or sglang or tensorrt-llm-1.3"),
        ("tensorrt-llm", {"draft_method": "mtp"}, "from the target.*--to tensorrt-llm-1.3"),
        ("sglang", {"draft": "suffix"}, "suffix.*--to vllm"),
        ("sglang", {"draft_method": "eagle3", "draft": TARGET}, "inside the target's checkpoint"),
    ],
)
def test_a_drafter_that_an_engine_lacks_is_sent_to_those_that_have_it(save, engine, about, message):
    with pytest.raises(InputError, match=message):
        export_policy(save(**about), engine)


@pytest.mark.parametrize(
    ("engine", "method"),
    [
        *(("sglang", method) for method in ("eagle3", "dflash", "dspark")),
        *(("tensorrt-llm-1.3", method) for method in ("eagle3", "dflash")),
    ],
)
def test_a_speculators_head_is_refused_where_it_would_not_load(save, engine, method):
    with pytest.raises(InputError, match=r"`speculators` format.*--to vllm"):
        export_policy(save(draft=str(HEADS / method), draft_method=method), engine)


def test_sglang_takes_a_speculators_dspark_head_with_the_whole_vocabulary(save, model):
    config = json.loads((HEADS / "dspark" / "config.json").read_text()) | {"draft_vocab_size": 256}
    result = export_policy(save(draft=model("head", **config), draft_method="dspark"), "sglang")
    assert sglang_flags(result)["algorithm"] == "DSPARK"
    assert says(result, "1.0.1 or later")


@pytest.mark.parametrize("about", [{}, {"draft": "ngram"}, {"draft_method": "dflash"}])
def test_sglang_is_not_left_to_its_limit_of_48_requests(save, about):
    result = export_policy(save(**about), "sglang")
    assert result.config.startswith("sglang serve --model-path ")
    assert flags(result)["--max-running-requests"] == "256"


def test_sglang_runs_enough_requests_to_reach_its_tables_last_row(save):
    path = save(draft_method="eagle3", summary={"depth_by_batch_size": {"1": 3, "512": 1}})
    assert flags(export_policy(path, "sglang"))["--max-running-requests"] == "512"


@pytest.mark.parametrize("method", ["mtp", "qwen3_5_mtp"])
def test_sglang_gets_a_table_for_the_targets_own_prediction_layers(save, method):
    result = export_policy(save(draft=TARGET, engine_args={"method": method}), "sglang")
    given = sglang_flags(result)
    assert (given["algorithm"], given["num-steps"], given["num-draft-tokens"]) == ("NEXTN", "4", "5")
    assert "draft-model-path" not in given
    assert list(json.loads(shlex.split(result.config)[1])) == ["1", "2", "8"]


@pytest.mark.parametrize(("method", "own"), [("dflash", {}), ("dspark", {"dspark-block-size": "2"})])
def test_sglang_gets_a_block_and_no_steps(save, method, own):
    given = sglang_flags(export_policy(save(draft_method=method), "sglang"))
    assert given == {"algorithm": method.upper(), "draft-model-path": DRAFT, "num-draft-tokens": "3"} | own


def test_sglangs_lookup_is_known_to_be_shared_between_clients(save):
    assert says(export_policy(save(draft="ngram"), "sglang"), "lets one client time")


def test_engine_arguments_that_are_left_out_are_named(save):
    path = save(engine_args={"method": "eagle3", "tensor_parallel_size": 4})
    assert says(export_policy(path, "sglang"), "gave vLLM tensor_parallel_size=4, which")


def test_sglang_gets_one_depth_for_a_draft_model(save):
    result = export_policy(save(), "sglang")
    wanted = {"algorithm": "STANDALONE", "draft-model-path": DRAFT, "num-steps": "2", "num-draft-tokens": "3"}
    assert {name: flags(result)[f"--speculative-{name}"] for name in wanted} == wanted
    assert result.rule == "fixed"


def test_sglang_gets_lower_bounds_for_eagle(save):
    path = save(engine_args={"method": "eagle3"})
    result = export_policy(path, "sglang")
    table = json.loads(shlex.split(result.config)[1])
    assert table == {size: {"candidate_steps": [depth]} for size, depth in {"1": 4, "2": 2, "8": 0}.items()}
    assert flags(result)["--speculative-algorithm"] == "EAGLE3"
    with pytest.raises(InputError, match="eagle3"):
        export_policy(path, "transformers")


def test_llama_cpp_gets_the_best_setting_at_batch_1(save):
    result = export_policy(save(), "llama.cpp")
    assert [flags(result)[f"--spec-draft-{name}"] for name in ("n-max", "p-min")] == ["6", "0.4"]
    assert flags(result)["-m"] == "it's big.gguf"
    assert result.gain_kept == pytest.approx(0.8)


def test_llama_cpps_ngram_is_never_longer_than_its_draft(save):
    path = save({"lookup": ([Setting(lookup_from=6, lookup_depth=2)] * 4, [1.5] * 4)})
    assert flags(export_policy(path, "llama.cpp"))["--spec-ngram-simple-size-n"] == "2"


@pytest.mark.parametrize("engine", FORMATS)
def test_lookup_is_exported_where_it_wins_or_is_the_only_drafter(save, engine):
    for given in ({"rules": RULES | {"lookup": GOOD_LOOKUP}}, {"draft": "ngram"}):
        config = export_policy(save(**given), engine).config
        assert "ngram" in config.lower()
        assert not any(word in config for word in ("small", "ngram.gguf", "assistant"))


def test_vllms_lookup_keeps_the_shortest_match(save):
    result = export_policy(save({"lookup": GOOD_LOOKUP}), "vllm")
    assert json.loads(flags(result)["--speculative-config"])["prompt_lookup_min"] == 3


@pytest.mark.parametrize("engine", FORMATS)
def test_a_table_of_zeros_turns_speculation_off(save, engine):
    zeros = {"fixed": ([Setting(1)] * 4, [0.9] * 4), "table": ([Setting()] * 4, [1.0] * 4)}
    for given in (
        {"rules": zeros, "policy_speedups": [1.0] * 4},
        {"summary": {"depth_by_batch_size": {"1": 0.2}}},
    ):
        result = export_policy(save(**given), engine)
        assert "turns speculation off" in result.notes[0]
        assert "small" not in result.config
        assert result.gain_kept is None


def test_a_live_only_policy_exports_its_mean_depths(save):
    result = export_policy(save(summary={"depth_by_batch_size": {"16": 0.4, "2": 3.6, "3": 1.5}}), "vllm")
    table = json.loads(flags(result)["--speculative-config"])["num_speculative_tokens_per_batch_size"]
    assert table == [[1, 2, 4], [3, 15, 2], [16, 1024, 0]]
    assert "unknown" in result.notes[0]


@pytest.mark.parametrize("rule", ["table", "confidence", "lookup"])
def test_transformers_loads_it(save, tiny_target, rule):
    config = json.loads(export_policy(save({rule: RULES[rule]}), "transformers").config)
    target, assistant = (transformers.AutoModelForCausalLM.from_pretrained(tiny_target) for _ in range(2))
    prompt = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8] * 2])
    plain = target.generate(prompt, max_new_tokens=20, do_sample=False)
    widths = []
    target.register_forward_pre_hook(
        lambda _, __, given: widths.append(given["input_ids"].shape[1]), with_kwargs=True
    )
    if rule != "lookup":
        assert not assistant.generation_config.update(**config)  # it returns the keys that it does not know
        config = {"assistant_model": assistant}
    assert torch.equal(target.generate(prompt, max_new_tokens=20, do_sample=False, **config), plain)
    # The random model is never confident, so the threshold ends a draft at its first token.
    assert widths[0] - prompt.shape[1] == {"table": 4, "confidence": 1, "lookup": 5}[rule]


def test_the_configuration_alone_goes_to_stdout(save):
    app = typer.Typer()
    app.command()(export)
    arguments = [str(save()), "--to", "transformers"]
    result = CliRunner().invoke(app, arguments)
    assert json.loads(result.stdout)["num_assistant_tokens"] == 6
    assert all(words in result.stderr for words in ("80% of the policy's gain (simulated)", "only a start"))
    both = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert (both["config"], both["notes"]) == (result.stdout.strip(), result.stderr.splitlines())


def test_bad_input(save, tmp_path):
    with pytest.raises(InputError, match="--to must be"):
        export_policy(save(), "ollama")
    with pytest.raises(InputError, match="no policy file"):
        export_policy(tmp_path / "missing", "vllm")
    with pytest.raises(InputError, match="no tuned settings"):
        export_policy(save(summary={}), "vllm")
    with pytest.raises(InputError, match="damaged"):
        export_policy(save(summary={"twin": {"loads": []}}), "vllm")


@pytest.mark.parametrize(
    "about",
    [{"engine_args": ["a=1"]}, {"draft_method": ["mtp"]}, {"engine_args": {"method": 3}}, {"traits": "none"}],
)
@pytest.mark.parametrize("depth_only", [False, True])
def test_a_policy_that_misdescribes_its_engine_gets_a_clear_error(save, about, depth_only):
    with pytest.raises(InputError, match=next(iter(about)) + "|method"):
        export_policy(save(depth_only=depth_only, **about), "vllm")
