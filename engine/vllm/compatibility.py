"""Checks at start-up that vLLM's scheduler, which is not a public interface, is still as we know it."""

import logging
from collections.abc import Mapping

from specrl.engine.errors import InputError

logger = logging.getLogger("vllm.specrl")

CHECKED_VERSIONS = ("0.32", "0.36")
USED_NAMES = {
    "Scheduler": (
        "add_request schedule update_from_output shutdown has_requests running waiting requests use_pp "
        "get_kv_cache_usage dynamic_sd_lookup current_step max_num_scheduled_tokens max_num_active_reqs "
        "finished_req_ids kv_cache_manager"
    ),
    "Request": (
        "request_id arrival_time priority max_tokens num_prompt_tokens num_tokens num_computed_tokens "
        "sampling_params all_token_ids spec_token_ids is_finished is_prefill_chunk num_in_flight_tokens "
        "resumable next_decode_eligible_step"
    ),
    "SchedulerOutput": (
        "num_scheduled_tokens total_num_scheduled_tokens scheduled_spec_decode_tokens "
        "num_spec_tokens_to_schedule finished_req_ids"
    ),
    "ModelRunnerOutput": "req_ids sampled_token_ids",
}


def changed_interface(version: str, detail: str) -> InputError:
    return InputError(
        f"The scheduler of vLLM {version} has changed, and specrl cannot steer it: {detail}. Install "
        f"`vllm=={CHECKED_VERSIONS[-1]}.*`, or serve without --scheduler-cls."
    )


def check_interface(version: str, samples: Mapping[str, object]) -> None:
    """`samples` holds an instance, or the dataclass, for each key of USED_NAMES."""
    missing = [
        f"{kind}.{name}"
        for kind, sample in samples.items()
        for name in USED_NAMES[kind].split()
        if not hasattr(sample, name) and name not in getattr(sample, "__dataclass_fields__", ())
    ]
    if missing:
        raise changed_interface(version, f"it lacks {', '.join(missing)}")
    if not version.startswith(tuple(f"{known}." for known in CHECKED_VERSIONS)):
        logger.warning(
            "specrl was tested with vLLM %s, and this is %s. Check the text and the speed.",
            " and ".join(CHECKED_VERSIONS),
            version,
        )
