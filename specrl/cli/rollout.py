"""`specrl rollout`."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from specrl.api import policy_file, read_controller
from specrl.cli.help import Command, Group
from specrl.engine.control.fleet import Fleet
from specrl.engine.control.state import ENGINE, Choice, State, Trial
from specrl.engine.costs.curve import DEPTH_LIMIT
from specrl.engine.errors import InputError
from specrl.engine.functions import names_function
from specrl.engine.policy.file import Policy
from specrl.engine.policy.names import RuleSpec, is_rule
from specrl.engine.recording.recordings import RecordingSet
from specrl.reports.rollout import status_json, status_lines

if TYPE_CHECKING:
    from specrl.engine.control.heartbeat import Description

logger = logging.getLogger(__name__)

WAIT_SECONDS = 3.0  # for the servers to take a change up
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The servers' control folder.")]
Named = Annotated[
    str,
    typer.Argument(metavar="CONTROLLER", help="A policy, any rule, or `engine` for vLLM's own behaviour."),
]
Recordings = Annotated[
    Path | None,
    typer.Option(help="To tune a rule that leaves a value out. Default: the bundled ones."),
]

rollout = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    help="Show, change and compare what running servers run.\n\nExample: specrl rollout compare control auto",
)


def _tuned(spec: RuleSpec, server: "Description", recordings: Path | None) -> Policy:
    from specrl.agents.preparation import tuned_policy
    from specrl.envs.simulator.recordings import bundled_recordings

    source = recordings or "the bundled recordings"
    logger.info("Tuning %s in the simulator, with a server's step costs and %s.", spec.name, source)
    return tuned_policy(spec, server, RecordingSet.load(recordings) if recordings else bundled_recordings())


def _choice(fleet: Fleet, name: str, recordings: Path | None) -> Choice:
    if not is_rule(name) and names_function(name):
        raise InputError(
            "Servers run no code from a control folder. Give MODULE:FUNCTION to a server's own --controller "
            "or SPECRL_POLICY, or save the agent as a policy file."
        )
    servers = [beat.description for beat in fleet.servers()]
    deepest = min((server.max_depth for server in servers), default=DEPTH_LIMIT)
    given, choice = None if name == ENGINE else read_controller(name, deepest), None
    needs_tuning = isinstance(given, RuleSpec) and given.complete() is None
    if recordings and not needs_tuning:
        raise InputError(f"--recordings is for tuning a rule, and {name} needs none. Leave it out.")
    if isinstance(given, Policy):
        choice = fleet.folder.store_file(policy_file(Path(name)), name)
        for difference in {
            text for server in servers for text in given.differences(given.about | server.about)
        }:
            logger.warning("The policy may be slower there (the text is unaffected): %s.", difference)
    elif given and given.name == "oracle":
        raise InputError("The oracle exists only in the simulator. Use it with `specrl eval --simulate`.")
    elif given and needs_tuning:
        if not servers:
            raise InputError(f"Tuning {name} needs a running server. Start one, or give all its values.")
        choice = fleet.folder.store(_tuned(given, servers[0], recordings), name)
    fleet.check(choice := choice or Choice(name))
    return choice


def _change(fleet: Fleet, edit: Callable[[State], State], *, replaces_damaged: bool = False) -> None:
    """Exits with status 1 if a server has not taken the change up."""
    state = fleet.change(edit, replaces_damaged=replaces_damaged)
    fleet.wait_for(state, WAIT_SECONDS)
    print(*status_lines(fleet, state), sep="\n")
    if any(beat.revision != state.revision for beat in fleet.servers()):
        logger.error("The change is written, but not every server runs it. Check `specrl rollout status`.")
        raise typer.Exit(1)


def _start(fleet: Fleet, trial: Trial) -> None:
    def edit(state: State) -> State:
        if state.trial and state.trial.trainer and not fleet.has_lapsed(state):
            raise InputError("`specrl train --attach` is using these servers. Stop it first.")
        return replace(state, trial=trial)

    _change(fleet, edit)


@rollout.command(cls=Command)
def status(
    folder: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Show each server, what it runs, and the latest comparison."""
    fleet = Fleet(folder)
    state = fleet.state()
    print(
        json.dumps(status_json(fleet, state), indent=2) if as_json else "\n".join(status_lines(fleet, state))
    )


@rollout.command("set", cls=Command)
def set_baseline(folder: Folder, controller: Named, recordings: Recordings = None) -> None:
    """Make a controller the baseline, which every server runs. This ends any trial."""
    with suppress(OSError):  # it can be set before any server starts
        folder.mkdir(exist_ok=True)
    fleet = Fleet(folder)
    choice = _choice(fleet, controller, recordings)
    _change(fleet, lambda state: state.with_baseline(choice), replaces_damaged=True)


@rollout.command(cls=Command)
def shadow(folder: Folder, controller: Named, recordings: Recordings = None) -> None:
    """Show a candidate some of the steps, and count what it would have done. It decides none."""
    fleet = Fleet(folder)
    _start(fleet, Trial("shadow", _choice(fleet, controller, recordings)))


@rollout.command(cls=Command)
def compare(
    folder: Folder,
    controller: Annotated[
        str | None,
        typer.Argument(metavar="[CONTROLLER]", help="As for `set`. Default: the present candidate."),
    ] = None,
    share: Annotated[float, typer.Option(help="Of the time, that the candidate gets: up to 0.5.")] = 0.5,
    stretch_seconds: Annotated[
        float | None,
        typer.Option(help="A stretch's work, in seconds of plain decoding. Default: by the load."),
    ] = None,
    recordings: Recordings = None,
) -> None:
    """Let a candidate and the baseline take turns on real traffic. One that clearly loses is stopped."""
    if not 0 < share <= 0.5:
        raise InputError(f"--share must be above 0 and at most 0.5, not {share}.")
    if stretch_seconds is not None and not 0 < stretch_seconds <= 86_400:
        raise InputError(f"--stretch-seconds must be above 0 and at most 86400, not {stretch_seconds}.")
    fleet = Fleet(folder)
    if controller:
        candidate = _choice(fleet, controller, recordings)
    elif (trial := fleet.state().trial) and not recordings:
        candidate = trial.candidate
    else:
        raise InputError("Name a controller to compare, as in `specrl rollout compare DIR auto`.")
    _start(fleet, Trial("compare", candidate, share, stretch_seconds))


@rollout.command(cls=Command)
def promote(folder: Folder) -> None:
    """Make the candidate the baseline."""
    fleet = Fleet(folder)

    def edit(state: State) -> State:
        if not state.trial or state.trial.mode == "explore":
            raise InputError("There is no candidate to promote. Start with `specrl rollout compare`.")
        proof = fleet.comparison(state) if state.trial.mode == "compare" else None
        if proof and proof.verdict == "loses":
            raise InputError(f"{proof} To run it all the same, use `specrl rollout set`.")
        if not (proof and proof.verdict == "wins"):
            logger.warning("No comparison has shown that %s wins.", state.trial.candidate)
        return state.with_baseline(replace(state.trial.candidate, proof=proof))

    _change(fleet, edit)


@rollout.command(cls=Command)
def rollback(folder: Folder) -> None:
    """Undo the last change: end the trial, or else go back to the baseline before."""

    def edit(state: State) -> State:
        if not (state.trial or state.earlier):
            raise InputError("There is no change to roll back. `specrl rollout set` names what to run.")
        return state.rolled_back()

    _change(Fleet(folder), edit)
