"""`specrl train --attach`."""

import shlex
import time
from pathlib import Path
from typing import Any

from specrl.agents.attach import AttachedTraining, TakenOverError, network_of
from specrl.agents.checkpoint import Checkpoint, RunFolder
from specrl.agents.ppo import one_thread
from specrl.api import policy_file
from specrl.cli.progress import show_progress
from specrl.engine.control.fleet import Fleet
from specrl.engine.errors import InputError
from specrl.engine.policy.file import Policy
from specrl.simulating import flag_of

POLL_SECONDS = 0.5


def _refuse_other_flags(options: dict[str, Any]) -> None:
    given = [
        *options["flags"].keys() - {"attach", "from"},
        *options["engine"],
        *options["sampling"].keys() - {"seed"},
    ]
    if given := given + ["decisions"] * ("decisions" in options):
        raise InputError(
            "With --attach, the servers have the models, the traffic and the targets. "
            f"Leave out {', '.join(sorted(map(flag_of, given)))}."
        )


def train_attached(folder: RunFolder, state: Checkpoint) -> None:
    _refuse_other_flags(state.options)
    flags, start = state.options["flags"], None
    is_first = not state.network
    if (
        is_first
        and "from" in flags
        and not (start := network_of(Policy.load(policy_file(Path(flags["from"])))))
    ):
        raise InputError("With --attach, --from takes a policy that is a network or `slack`. Leave it out.")
    fleet = Fleet(Path(flags["attach"]))
    with one_thread(), show_progress(60 * state.options["minutes"], state.spent_seconds) as status:
        training = AttachedTraining(fleet, folder, state)
        try:
            training.start(start)
            while training.poll():
                status(training.doing)
                time.sleep(POLL_SECONDS)
        except TakenOverError as error:
            resume = f"specrl train --resume --out {shlex.quote(str(folder.path))}"
            raise InputError(f"{error} Go on with: {resume}") from None
        except OSError as error:
            raise InputError(
                f"Cannot use {error.filename}: {error.strerror}. The trainer must be able to read and remove "
                "what the servers write, so run it as their user or group."
            ) from error
        finally:
            training.stop()
    _report(training, fleet, folder, state)


def _report(training: AttachedTraining, fleet: Fleet, folder: RunFolder, state: Checkpoint) -> None:
    print(f"PPO made {state.live_updates} updates from the servers' logs.")
    for comparison in training.comparisons:
        print(comparison)
    if training.is_promoted(now := fleet.state()):
        print(f"Verdict: promoted {now.baseline}.")
        print(f"Policy: {folder.policy}")
        print(f"Undo it: specrl rollout rollback {shlex.quote(str(fleet.folder.path))}")
    elif "promoted" in state.attached:
        print(f"Verdict: {state.attached['promoted']} was promoted, and has since been replaced.")
    elif any(
        comparison.speedup_interval or comparison.verdict == "loses" for comparison in training.comparisons
    ):
        print("Verdict: no candidate was shown to win, so the baseline stays.")
    else:
        print("No verdict: there was too little traffic to tell, so the baseline stays.")
        print(f"Go on: specrl train --resume --out {shlex.quote(str(folder.path))} --minutes MORE")
    print(f"Curves: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}")
