"""Model selection: the rule or PPO checkpoint that scores best on held-out texts is exported."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

from specrl.agents.run import TrainingRun
from specrl.agents.task import Task
from specrl.engine.policy.file import Policy
from specrl.engine.policy.rules import OFF
from specrl.engine.policy.version1 import DepthNetwork

ROUNDING = 1e-9
EARLIER, GIVEN = "the earlier policy", "--from"
DEFAULTS = (EARLIER, GIVEN, "auto")


class Selection:
    """Keeps the best candidate so far in the run's policy file. A tie goes to the earlier one.

    With `doubts`, the held-out texts are too few to choose by. The file then holds what would have run with
    no training: the first of DEFAULTS that is offered.
    """

    def __init__(self, run: TrainingRun, held_out: Task, doubts: Sequence[str] = ()) -> None:
        self._run, self.task, self._doubts = run, held_out, doubts
        self._plain = held_out.scores(OFF)

    def consider(self, label: str, policy: Policy) -> list[float]:
        """Scores a candidate, saves it if it is the best, and returns its score at each load.

        At a batch size where it loses to plain decoding, it is made to decode plainly. Under a load whose
        batch size varies that cannot be done, and it is not eligible.
        """
        task, state = self.task, self._run.state
        scores = task.scores(policy if isinstance(policy.controller, DepthNetwork) else policy.controller)
        loses = [score < plain * (1 - ROUNDING) for score, plain in zip(scores, self._plain, strict=True)]
        is_plain = {
            load.concurrency: lost for load, lost in zip(task.loads, loses, strict=True) if any(loses)
        }
        is_out = any(loses) and not task.loads[0].has_fixed_concurrency
        score = geometric_mean(scores if is_out else list(map(max, scores, self._plain)))
        best = max((other["score"] for other in state.candidates if other["is_eligible"]), default=0)
        if self._doubts:
            is_chosen = label in DEFAULTS and state.chosen not in DEFAULTS
            policy = policy.with_doubts(self._doubts)
        else:
            is_chosen = not is_out and score > best * (1 + ROUNDING)
            policy = replace(policy, is_plain=is_plain)
        if is_chosen:
            policy.save(self._run.folder.policy)
            state.chosen = label
        state.candidates.append({"label": label, "score": score, "is_eligible": not is_out})
        self._run.save()
        return scores
