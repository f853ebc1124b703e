import json
import shlex
from dataclasses import replace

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
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import Rule
from specrl.engine.policy.version1 import DepthActions
from specrl.export.engines import FORMATS, export_policy
from tests.serving import pinned_policy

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


@pytest.mark.parametrize("draft_size", [100, 128])
def test_vllm_is_known_to_refuse_unequal_vocabularies(save, tmp_path, draft_size):
    for name, size in (("big", 128), ("small", draft_size)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps({"vocab_size": size}))
    policy = Policy.load(path := save())
    replace(policy, about={"target": str(tmp_path / "big"), "draft": str(tmp_path / "small")}).save(path)
    warnings = [note for note in export_policy(path, "vllm").notes if "vocab_size" in note]
    assert ["128 and 100" in note for note in warnings] == [True] * (draft_size != 128)


def test_vllm_runs_a_policy_that_needs_no_logits(save):
    path = save(depth_only=True)
    result = export_policy(path.parent, "vllm")
    assert str(path) in result.config
    assert "--scheduler-cls" in flags(result)


def test_tensorrt_gets_both_ends_of_each_range(save):
    assert yaml.safe_load(export_policy(save(), "tensorrt-llm").config)["speculative_config"] == {
        "decoding_type": "DraftTarget",
        "speculative_model": DRAFT,
        "max_draft_len": 4,
        "draft_len_schedule": {1: 4, 2: 2, 7: 2, 8: 0, 65536: 0},
    }


def test_tensorrts_schedule_starts_at_its_deepest_and_keeps_its_tail(save):
    rising = {"table": ([Setting(2), Setting(3), Setting(1), Setting(1)], [1.6, 1.3, 1.1, 1.1])}
    result = export_policy(save(rising), "tensorrt-llm")
    assert yaml.safe_load(result.config)["speculative_config"]["draft_len_schedule"] == {
        1: 2,
        3: 2,
        4: 1,
        65536: 1,
    }
    assert "at most" in result.notes[0]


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
