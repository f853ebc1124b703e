"""A policy as the configuration of another engine. Each engine's own words are in a `to_` module."""

from dataclasses import dataclass
from pathlib import Path

from specrl.api import policy_file
from specrl.engine.errors import InputError
from specrl.engine.policy.file import Policy
from specrl.engine.vllm.command import engine_arguments
from specrl.export import to_llama_cpp, to_sglang, to_tensorrt, to_transformers, to_vllm
from specrl.export.pair import Pair
from specrl.export.static_settings import Choice, Static, choose

FORMATS = {
    **{name: release.format for name, release in to_vllm.RELEASES.items()},
    "sglang": to_sglang.FORMAT,
    **{name: series.format for name, series in to_tensorrt.SERIES.items()},
    "transformers": to_transformers.FORMAT,
    "llama.cpp": to_llama_cpp.FORMAT,
}
NO_GAIN = 1.005
ONLY_A_START = (
    "This was tuned on the costs of the engine that the policy was trained on, so it is only a start on "
    "another engine or machine: measure it there against plain decoding."
)


@dataclass(frozen=True)
class Export:
    engine: str
    config: str
    notes: list[str]
    rule: str
    gain_kept: float | None = None  # the share of the policy's gain over plain decoding; None if unknown
    simulated: bool = True


def export_policy(path: Path, engine: str) -> Export:
    """`path` is a policy file or the run folder that holds it. No model is loaded."""
    if engine not in FORMATS:
        raise InputError(f"--to must be one of {', '.join(FORMATS)}, not {engine!r}.")
    path = policy_file(path)
    policy, form = Policy.load(path), FORMATS[engine]
    pair = Pair.of(policy)
    caveat = [policy.caveat] if policy.caveat else []
    if engine in to_vllm.RELEASES and not policy.needs_logits:
        command, usage = to_vllm.RELEASES[engine].serve_policy(policy, path, pair)
        return Export(engine, command, [*caveat, *usage, ONLY_A_START], "policy", 1.0, simulated=False)
    _require_drafter(engine, pair)
    choice = choose(
        policy,
        lambda static: form.express(static, pair),
        lookup_only=pair.has_only_lookup,
        batch_1_only=form.batch_1_only,
    )
    config, usage = form.render(_within_block(choice.static, pair), pair)
    share, gain = _gain_kept(choice)
    verdict = [f"Nothing that {engine} can express beats plain decoding, so this turns speculation off."]
    notes = [
        *caveat,
        *(verdict if choice.static.is_off else []),
        gain,
        *usage,
        *_left_out(pair),
        ONLY_A_START,
    ]
    return Export(engine, config, notes, choice.rule, share, simulated=choice.speedup is not None)


def _require_drafter(engine: str, pair: Pair) -> None:
    methods = FORMATS[engine].methods
    if methods is None or pair.has_only_lookup:
        return
    if pair.method not in methods:
        able = [name for name, form in FORMATS.items() if pair.method in (form.methods or ())]
        raise InputError(
            f"This policy's drafter is {pair.method}, which cannot be exported to {engine}. "
            f"Use --to {' or '.join(['vllm', *able])}."
        )
    if pair.is_bundled and pair.method not in ("mtp", "dspark"):
        raise InputError(
            f"This policy's {pair.method} head is inside the target's checkpoint, where only vLLM looks for "
            "one. Train with the head's own folder as --draft, or use --to vllm."
        )


def _within_block(static: Static, pair: Pair) -> Static:
    """Training cut any deeper setting to the head's block, but an engine would stretch the block to it."""
    if static.is_lookup or not (block := pair.block_depth):
        return static
    return static.changed(lambda draft: draft._replace(depth=min(draft.depth, block)))


def _left_out(pair: Pair) -> list[str]:
    """A model that was trained on several GPUs may not fit on one."""
    given = ", ".join(f"{key}={value}" for key, value in engine_arguments(pair.about).items())
    return [f"Training gave vLLM {given}, which this leaves out. Add what the model needs."] if given else []


def _gain_kept(choice: Choice) -> tuple[float | None, str]:
    if choice.speedup is None or choice.policy_speedup is None:
        return (
            None,
            "This follows the policy's mean depths. The gain kept is unknown: it has no simulated results.",
        )
    first, last = choice.loads[0], choice.loads[-1]
    sizes = f"batch size {first}" if first == last else f"batch sizes {first} to {last}"
    bound = "at most " if choice.is_upper_bound else ""
    speeds = (
        f"{bound}{choice.speedup:.2f} times plain decoding's speed against the policy's "
        f"{choice.policy_speedup:.2f}, at {sizes}"
    )
    if choice.policy_speedup < NO_GAIN:
        return None, f"The policy has no gain to keep here (simulated): {speeds}."
    share = (choice.speedup - 1) / (choice.policy_speedup - 1)
    return (
        share,
        f"The `{choice.rule}` rule keeps {bound}{share:.0%} of the policy's gain (simulated): {speeds}.",
    )
