"""What `specrl rollout` prints of a control folder."""

from dataclasses import asdict, astuple
from typing import Any

from specrl.engine.control.fleet import Fleet
from specrl.engine.control.heartbeat import Heartbeat, Shadowed
from specrl.engine.control.state import State, printable

_DOINGS = {"shadow": "shadowed", "compare": "in a comparison", "explore": "exploring for a trainer"}


def _shadowed(state: State, servers: list[Heartbeat]) -> Shadowed | None:
    if not (state.trial and state.trial.mode == "shadow"):
        return None
    own = [astuple(beat.shadowed) for beat in servers if beat.trial == state.trial.id]
    return Shadowed(*map(sum, zip(*own, strict=True)))


def status_json(fleet: Fleet, state: State) -> dict[str, Any]:
    servers, comparison = fleet.servers(), fleet.comparison(state)
    trial, shadowed = None if fleet.has_lapsed(state) else state.trial, _shadowed(state, servers)
    met = (comparison and comparison.shares_met) or (None, None)
    return {
        "baseline": state.baseline and str(state.baseline),
        "candidate": trial and str(trial.candidate),
        "mode": trial and trial.mode,
        "earlier": [choice and str(choice) for choice in state.earlier],
        "servers": [
            {
                "name": beat.server,
                "controller": beat.controller,
                **{key: beat.description.about.get(key) for key in ("engine", "target", "draft")},
                "is_current": beat.revision == state.revision,
                "fallback": beat.fallback,
                "problems": beat.problems,
            }
            for beat in servers
        ],
        "compared": comparison and {"baseline": comparison.baseline, "candidate": comparison.candidate},
        "verdict": comparison and comparison.verdict,
        "pairs": comparison and comparison.tally.costs.count,
        "speedup": comparison and comparison.speedup,
        "speedup_interval": comparison and comparison.speedup_interval,
        "baseline_share_met": met[0],
        "candidate_share_met": met[1],
        "share_met_gain_interval": comparison and comparison.share_gain_interval,
        "shadow": shadowed and asdict(shadowed),
    }


def _server_lines(beat: Heartbeat, state: State) -> list[str]:
    notes = [] if beat.revision == state.revision else ["does not follow the last change"]
    notes += [f"fallen back ({beat.fallback})"] if beat.fallback else []
    line = f"  {beat.server} ({beat.description.about.get('engine')}) runs {beat.controller}"
    return ["; ".join([line, *notes]), *(f"    {problem}" for problem in beat.problems)]


def status_lines(fleet: Fleet, state: State) -> list[str]:
    servers, lines = fleet.servers(), [f"Baseline: {state.baseline_name}"]
    if (undone := state.rolled_back()).baseline != state.baseline:
        lines[0] += f" (a rollback goes to {undone.baseline_name})"
    if state.trial:
        doing = "no longer tried, as its trainer has gone" if fleet.has_lapsed(state) else None
        lines.append(f"Candidate: {state.trial.candidate}, {doing or _DOINGS[state.trial.mode]}")
    if (sums := _shadowed(state, servers)) and sums.steps:
        depths = (total / max(sums.sequences, 1) for total in (sums.candidate_depth, sums.baseline_depth))
        lines.append(
            f"Of {sums.steps} steps, it planned {sums.differing} otherwise and failed in {sums.errors}. "
            "Its mean depth is {:.2f}, against {:.2f}.".format(*depths)
        )
    if comparison := fleet.comparison(state):
        is_running = state.trial and state.trial.mode == "compare"
        lines.append(f"{'Comparison' if is_running else 'Last comparison'}: {comparison}")
    lines.append(f"Servers: {len(servers) or 'none is running with this folder'}")
    lines += [line for beat in servers for line in _server_lines(beat, state)]
    return list(map(printable, lines))
