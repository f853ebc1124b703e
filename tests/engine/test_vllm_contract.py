"""What the adapter assumes of vLLM, held against the source of its published wheels: `make vllm-source`."""

import ast
import inspect
import tomllib
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from specrl.engine.vllm import setup
from specrl.engine.vllm.command import TABLE_KEY, graph_table, table_rows
from specrl.engine.vllm.compatibility import CHECKED_VERSIONS, USED_NAMES
from tests.vllm_source import FOLDER, Source, branches, calls, cut_out, members, reads

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not FOLDER.exists(), reason="needs `make vllm-source`"),
]
NEW, OLD = Source("0.36.0"), Source("0.32.0")
SCHEDULER, QUEUES = "v1/core/sched/scheduler", "v1/core/sched/request_queue"
RUNNER, DRAFTERS = "v1/worker/gpu/model_runner", "v1/worker/gpu/spec_decode"
HOMES = {
    "Scheduler": SCHEDULER,
    "Request": "v1/request",
    "SchedulerOutput": "v1/core/sched/output",
    "ModelRunnerOutput": "v1/outputs",
}
CONFIG_FIELDS = {
    ("vllm", "VllmConfig"): (
        "speculative_config model_config scheduler_config parallel_config device_config cache_config "
        "compilation_config num_speculative_tokens"
    ),
    ("speculative", "SpeculativeConfig"): (
        f"method model num_speculative_tokens {TABLE_KEY} enable_adaptive_verification parallel_drafting "
        "use_multi_module_mtp draft_model_config draft_parallel_config prompt_lookup_min prompt_lookup_max "
        "suffix_decoding_max_cached_requests"
    ),
    ("model", "ModelConfig"): (
        "model max_model_len is_diffusion is_hybrid hf_config hf_text_config get_hidden_size get_vocab_size "
        "quantization dtype"
    ),
    ("scheduler", "SchedulerConfig"): (
        "async_scheduling policy max_num_seqs enable_chunked_prefill disable_chunked_mm_input scheduler_cls"
    ),
    ("parallel", "ParallelConfig"): "data_parallel_size data_parallel_index tensor_parallel_size worker_cls",
    ("cache", "CacheConfig"): "enable_prefix_caching block_size cache_dtype",
    ("device", "DeviceConfig"): "device_type",
    ("compilation", "CompilationConfig"): "cudagraph_mode",
    ("compilation", "CUDAGraphMode"): "has_full_cudagraphs separate_routine",
}
# Read with a default, which would hide a change of name.
ONE_VERSION_ONLY = [
    (OLD, "config/vllm", "VllmConfig", "use_v2_model_runner"),
    (OLD, HOMES["SchedulerOutput"], "SchedulerOutput", "num_invalid_spec_tokens"),
    (NEW, "config/vllm", "VllmConfig", "gpu_iteration_timing"),
    (NEW, "config/scheduler", "SchedulerConfig", "async_scheduling_depth"),
    (NEW, HOMES["SchedulerOutput"], "SchedulerOutput", "skip_drafts"),
    (NEW, "v1/outputs", "ModelRunnerOutput", "num_verified_tokens_per_req"),
    (NEW, "v1/outputs", "ModelRunnerOutput", "iteration_records"),
    (NEW, SCHEDULER, "Scheduler", "collect_stats"),
]


@pytest.fixture(params=CHECKED_VERSIONS)
def source(request):
    return Source(f"{request.param}.0")


def table_functions(source):
    names = "validate_and_normalize_dynamic_sd_schedule", "build_dynamic_sd_schedule_lookup"
    return [source.find("v1/spec_decode/dynamic/utils", name) for name in names]


def parameters(function):
    return [argument.arg for argument in function.args.args[1:]]


@pytest.mark.parametrize("kind", USED_NAMES)
def test_every_used_name_exists(source, kind):
    assert set(USED_NAMES[kind].split()) - members(source.find(HOMES[kind], kind)) == set()


@pytest.mark.parametrize(("path", "kind"), CONFIG_FIELDS)
def test_every_configuration_field_exists(source, path, kind):
    assert set(CONFIG_FIELDS[path, kind].split()) - members(source.find(f"config/{path}", kind)) == set()


def test_those_fields_are_all_that_setup_reads():
    holders = ("_config", "speculation", "model", "settings", "parallel", "cache", "graphs")
    read = set()
    for node in ast.walk(tree := ast.parse(inspect.getsource(setup))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith(holders):
            read.add(node.attr)
    read |= {call.args[1].value for call in calls(tree, "getattr") if isinstance(call.args[1], ast.Constant)}
    listed = {*" ".join(CONFIG_FIELDS.values()).split(), *(row[-1] for row in ONE_VERSION_ONLY)}
    assert read - listed == {"to_dict", "num_hidden_layers"}  # of transformers' configuration


@pytest.mark.parametrize(("version", "path", "kind", "name"), ONE_VERSION_ONLY)
def test_names_of_one_version_exist_there(version, path, kind, name):
    assert name in members(version.find(path, kind))


def test_the_sample_request_can_be_built(source):
    names = parameters(source.find("v1/request", "Request.__init__"))
    assert names[:4] == ["request_id", "prompt_token_ids", "sampling_params", "pooling_params"]


def test_schedule_reads_the_limits_afresh(source):
    limits = {"dynamic_sd_lookup", "max_num_scheduled_tokens", "max_num_active_reqs"}
    schedule = source.find(SCHEDULER, "Scheduler.schedule")
    assert limits | {"spec_token_ids", "next_decode_eligible_step"} <= reads(schedule)


def test_a_ragged_step_is_not_uniform_and_so_has_no_full_graph(source):
    name = "is_uniform_query_len"
    is_uniform = cut_out(source.find("v1/worker/utils", name))[name]
    assert is_uniform(3, 15, 5) and not is_uniform(3, 14, 5)
    assert calls(source.find("v1/worker/utils", "get_uniform_decode_token_count"), name)
    assert "uniform_token_count" in reads(source.find("v1/worker/gpu/cudagraph_utils", "_is_compatible"))


def test_the_output_leaves_before_the_drafter_runs(source):
    sample = source.find(RUNNER, "GPUModelRunner.sample_tokens")
    (output,), (drafting,) = calls(sample, "AsyncOutput"), calls(sample, "speculator.propose")
    assert output.lineno < drafting.lineno


@pytest.mark.parametrize("falls", [False, True])
@pytest.mark.parametrize(("depth", "seats"), [(4, 5), (4, 6), (1, 32), (8, 256), (4, 2048)])
def test_our_table_gets_each_depth_graphs_up_to_nearly_the_largest_batch(depth, seats, falls):
    name, rows = "get_decode_cudagraph_query_lens", table_rows(graph_table(depth, seats, falls=falls))
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_seqs=seats),
        speculative_config=SimpleNamespace(
            uses_dynamic_speculative_decoding=lambda: True, **{TABLE_KEY: rows}
        ),
        num_speculative_tokens=depth,
    )
    query_lens = cut_out(*table_functions(NEW), NEW.find("config/vllm", f"VllmConfig.{name}"))[name]
    widest = query_lens(config, depth + 1)
    assert sorted(widest) == list(range(1, depth + 2)) and min(widest.values()) >= seats - depth


def test_vllm_reads_our_table_as_we_mean_it(source):
    lookup = cut_out(*table_functions(source))["build_dynamic_sd_schedule_lookup"]
    assert lookup(table_rows(graph_table(2, 9, falls=True)), 9, 2)[1:] == [2, 2, 1, 1, 0, 0, 2, 1, 0]
    assert lookup(table_rows(graph_table(2, 6, falls=False)), 6, 2)[1:] == [2, 2, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("drafter", "obeys_in_old", "obeys_in_new"),
    [("standalone_ar", False, True), ("multi_module_mtp", False, False), ("dflash", False, True)],
)
def test_which_drafters_look_at_the_rounds(source, drafter, obeys_in_old, obeys_in_new):
    module = source.find(f"{DRAFTERS}/{drafter}/speculator")
    proposals = [node for node in ast.walk(module) if getattr(node, "name", None) == "propose"]
    obeys = any(branches(propose, "num_speculative_tokens") for propose in proposals)
    assert proposals and obeys == (obeys_in_new if source.is_new else obeys_in_old)


def test_a_block_drafter_at_no_rounds_stores_the_context_and_returns():
    propose = NEW.find(f"{DRAFTERS}/dflash/speculator", "DFlashSpeculator.propose")
    early = [
        one for one in branches(propose, "num_speculative_tokens") if isinstance(one.body[-1], ast.Return)
    ]
    assert any(calls(branch, "_precompute_context_kv") for branch in early)
    assert "propose" not in members(NEW.find(f"{DRAFTERS}/dspark/speculator", "DSparkSpeculator"))


def test_lookup_on_a_gpu_fills_a_draft_with_the_last_token(source):
    choices = calls(source.find(f"{DRAFTERS}/ngram/speculator"), "tl.where")
    assert "last_tok" in [ast.unparse(call.args[2]) for call in choices]


def test_a_dense_models_ranks_are_made_independent(source):
    name = "reconfigure_for_independent_dp_rank"
    assert calls(source.find("v1/engine/core", "EngineCoreProc"), name)
    statements = set(map(ast.unparse, source.find("config/parallel", f"ParallelConfig.{name}").body))
    assert "self.data_parallel_size = 1" in statements
    assert not any(line.startswith("self.data_parallel_index") for line in statements)


def test_a_prefix_look_up_gives_tokens_second_and_counts_no_hit(source):
    look_up = source.find("v1/core/kv_cache_manager", "KVCacheManager.get_computed_blocks")
    assert ast.unparse(look_up.body[-1].value.elts[1]) == "num_new_computed_tokens"
    assert "prefix_cache_stats" not in reads(look_up)
    assert "kv_cache_report_mode" in members(source.find("v1/request", "Request"))


def test_requests_that_hold_blocks_wait_in_a_queue_of_their_own(source):
    assert "kv_holding_waiting" in reads(source.find(SCHEDULER, "Scheduler.schedule"))


def test_a_plain_queue_can_stand_in_for_the_tallied_one():
    tallied, plain = (NEW.find(QUEUES, f"{kind}RequestQueue") for kind in ("Tallied", "FCFS"))
    assert {name for name in members(tallied) - members(plain) if name and name[0] != "_"} == set()
    assert calls(NEW.find(QUEUES, "TalliedRequestQueue.remove_requests"), "_tally.discard")
    assert calls(NEW.find(QUEUES, "TalliedRequestQueue.add_request"), "_tally.add")


def test_an_attribute_added_to_the_schedulers_output_reaches_the_workers(source):
    output = source.find(HOMES["SchedulerOutput"], "SchedulerOutput")
    assert list(map(ast.unparse, output.decorator_list)) == ["dataclass"] and not output.bases  # no slots
    assert not members(output) & {"__reduce__", "__reduce_ex__", "__getstate__"}
    assert "pickle" in reads(source.find("distributed/device_communicators/shm_broadcast", "MessageQueue"))


def test_the_drafter_gets_the_batch_first_and_other_calls_are_marked_as_dummies(source):
    proposals = calls(source.find(RUNNER), "speculator.propose")
    (real,) = [call for call in proposals if "dummy_run" not in [word.arg for word in call.keywords]]
    assert ast.unparse(real.args[0]) == "input_batch"
    assert "num_reqs" in members(source.find("v1/worker/gpu/input_batch", "InputBatch"))
    assert "draft_tokens" in members(source.find(f"{DRAFTERS}/speculator", "DraftModelSpeculator"))


def test_the_first_runner_names_the_drafters_arguments():
    proposals = calls(OLD.find("v1/worker/gpu_model_runner"), "drafter.propose")
    assert any(not call.args and "next_token_ids" in [w.arg for w in call.keywords] for call in proposals)


def test_the_worker_has_the_methods_that_ours_overrides(source):
    assert parameters(source.find("v1/worker/gpu_worker", "Worker.execute_model"))[0] == "scheduler_output"
    assert "load_model" in members(source.find("v1/worker/gpu_worker", "Worker"))


def test_the_engine_steps_only_a_scheduler_that_has_requests(source):
    if source.is_new:
        assert calls(source.find(SCHEDULER, "Scheduler.should_schedule"), "self.has_requests")
    step = source.find("v1/engine/core", "EngineCore.step_with_batch_queue")
    assert reads(step) & {"has_requests", "should_schedule"}


def test_true_times_count_the_scheduled_tokens_and_need_statistics():
    schedule = NEW.find(SCHEDULER, "Scheduler.schedule")
    (prefill,) = (
        node.value
        for node in ast.walk(schedule)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith(".num_prefill_tokens")
    )
    assert {"total_num_scheduled_tokens", "num_decode_tokens"} <= reads(prefill)
    assert any(calls(branch, "IterationDetails") for branch in branches(schedule, "collect_stats"))
    fields = {"num_ctx_tokens", "num_generation_tokens", "elapsed_ms", "is_dummy"}
    assert fields <= members(NEW.find("v1/metrics/stats", "SchedulerIterationDetails"))


def test_specrl_can_be_installed_beside_it(source):
    """Two ranges that overlap both hold one of their bounds."""
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text())["project"]
    ours = {canonicalize_name(one.name): one.specifier for one in map(Requirement, project["dependencies"])}
    shared = [one for one in map(Requirement, source.requirements()) if canonicalize_name(one.name) in ours]
    assert shared
    for theirs in shared:
        both = theirs.specifier & ours[canonicalize_name(theirs.name)]
        assert any(bound.version in both for bound in both if "*" not in bound.version), theirs
