"""Checks at start-up that vLLM's scheduler, which is not a public interface, is still as we know it."""

import logging
from collections.abc import Mapping

from specrl.engine.errors import InputError

logger = logging.getLogger("vllm.specrl")

TESTED_VERSION = "0.32"
USED_NAMES = {
    "Scheduler": (
        "schedule update_from_output shutdown has_requests running requests get_request_counts "
        "get_kv_cache_usage num_spec_tokens max_model_len dynamic_sd_lookup current_step set_pause_state"
    ),
    "Request": (
        "request_id arrival_time max_tokens num_prompt_tokens sampling_params all_token_ids spec_token_ids "
        "is_finished is_prefill_chunk num_in_flight_tokens resumable next_decode_eligible_step"
    ),
    "SchedulerOutput": (
        "scheduled_new_reqs num_scheduled_tokens scheduled_spec_decode_tokens num_invalid_spec_tokens "
        "finished_req_ids preempted_req_ids"
    ),
    "ModelRunnerOutput": "req_ids sampled_token_ids",
}


def changed_interface(version: str, detail: str) -> InputError:
    return InputError(
        f"The scheduler of vLLM {version} has changed, and specrl cannot steer it: {detail}. Install "
        f"`vllm=={TESTED_VERSION}.*`, or serve without --scheduler-cls: the batch-size table works alone."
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
    if not version.startswith(f"{TESTED_VERSION}."):
        logger.warning(
            "specrl was tested with vLLM %s, and this is %s. Check the text and the speed.",
            TESTED_VERSION,
            version,
        )
