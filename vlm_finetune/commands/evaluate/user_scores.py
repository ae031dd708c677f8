"""Loads and runs the metrics and rewards that a user names.

They are computed only after all answers have been generated.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vlm_finetune.commands.evaluate.outputs import Questions
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.metrics.choice_scores import CHOICE_SCORES
from vlm_finetune.metrics.custom import Metric, metric_value, refuse_taken
from vlm_finetune.metrics.outputs import PREFERENCE, REWARD, Outputs
from vlm_finetune.metrics.references import reply_of, right_answers
from vlm_finetune.metrics.rewards import Rewards
from vlm_finetune.metrics.score import score_empty_answers
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn


@dataclass(frozen=True)
class UserScores:
    """Contains the user's metric functions by name, and the rewards if there are any."""

    metrics: Mapping[str, Metric]
    rewards: Rewards | None

    def check(self, questions: Questions, chat: ToolChatFormat | None) -> None:
        """Raise `UserError` if a reward does not suit the rows, or a metric's name is taken. No user's code runs."""
        if self.rewards and chat:
            self.rewards.check(questions.rows, chat)
        if self.metrics:
            taken = list(score_empty_answers(list(questions.asked.values()), chat).totals)
            taken += ["accuracy", *CHOICE_SCORES] if questions.choices else []
            taken += [REWARD] if self.rewards else []
            taken += [PREFERENCE] if any(row.rejected for row in questions.rows) else []
            refuse_taken(name for name in taken if name in self.metrics)

    def added_to(self, outputs: Outputs, questions: Questions) -> Outputs:
        """Return one model's outputs with the values of the metrics and rewards. This runs the user's code."""
        metrics, rewards = {}, {}
        for position, answer in outputs.answers.items():
            row = questions.to_answer[position]
            if position in questions.asked:
                text, references = reply_of(answer).shown, right_answers(row)
                metrics[position] = {
                    name: metric_value(name, metric, text, references) for name, metric in self.metrics.items()
                }
            if self.rewards:
                rewards[position] = self.rewards(row, [answer])[0].total
        return replace(outputs, metrics=metrics, rewards=rewards)


@contextmanager
def answers_saved_on_failure(save: Callable[[], Path]) -> Iterator[None]:
    """Call `save` if the user's code in the block fails, exits or is interrupted, and say where the answers are."""
    try:
        yield
    except BaseException as error:
        saved = f"All answers are saved in {save()}, with the built-in scores only."
        if isinstance(error, UserError):
            raise UserError(f"{error}\n{saved}") from error
        warn(saved)
        raise


def allowed_rewards(run: SavedRun) -> Rewards | None:
    """Return the rewards that the command names, or else those of the run.

    A reward function in a saved run is code. It runs only if the user names it again or trusts the run.
    """
    named = run.settings.objective.named_rewards
    code = [reward.source for reward in named if reward.is_code]
    if code and "reward" not in run.flags and not run.settings.model.trust_remote_code:
        warn(
            f"The reward is not scored, since {code[0]} is code. "
            "To run it, name the rewards again with --reward, or pass --trust-remote-code."
        )
        return None
    return Rewards(named, run.settings.data.reading_version > 1) if named else None
