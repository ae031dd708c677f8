"""Implements group relative policy optimization (GRPO).

It samples answers, and makes those with higher rewards more likely.
"""

from dataclasses import dataclass, replace
from statistics import fmean, stdev

from lightning import Callback
from torch import Tensor

from vlm_finetune.config import Settings
from vlm_finetune.config.objective import BUILT_IN_NEEDS
from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.data.encoding.tool_calls import with_calls
from vlm_finetune.data.row import Generation
from vlm_finetune.data.splits import Split
from vlm_finetune.metrics.rewards import CHECKED_ROWS, Rewarded, Rewards
from vlm_finetune.training.callbacks.grpo_samples import DrawnAnswers
from vlm_finetune.training.objectives.base import Gather, Objective, StepContext
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.ranks import to_device

_EPSILON = 1e-4
"""Added to the standard deviation of a group's rewards, which may be zero."""


@dataclass(frozen=True)
class AnswerGroup:
    """Contains the answers that were sampled for one prompt, with their rewards."""

    position: int
    """The prompt's position among the rows of the step."""
    answers: list[Generation]
    rewards: list[Rewarded]

    @property
    def totals(self) -> list[float]:
        return [reward.total for reward in self.rewards]

    @property
    def has_equal_rewards(self) -> bool:
        return len(set(self.totals)) == 1

    def advantages(self) -> list[float]:
        """Return how many standard deviations each answer's reward lies above the group's mean."""
        mean, deviation = fmean(self.totals), stdev(self.totals)
        return [(total - mean) / (deviation + _EPSILON) for total in self.totals]


class Grpo(Objective):
    """The loss is a policy gradient with a KL penalty, as a mean over all answer tokens of the step.

    For one token with the probability p, in an answer with the reward R:

        A    = (R - mean of the group's rewards) / (their standard deviation + 1e-4)
        KL   = exp(d) - d - 1, with d = log p_reference - log p     (Schulman's k3 estimator)
        loss = (-A + beta * KL) * p / stop_gradient(p)

    Each sample is used for one update. So the policy that sampled is the one that is trained, the ratio is always 1,
    and PPO's clipping is not needed.

    See Shao et al., 2024, "DeepSeekMath" (arXiv:2402.03300). The mean over the step's tokens is from Yu et al., 2025,
    "DAPO" (arXiv:2503.14476).
    """

    needs = BUILT_IN_NEEDS["grpo"]

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._rewards = Rewards(settings.objective.named_rewards, settings.data.reading_version > 1)
        self.groups: list[AnswerGroup] = []
        """The groups of the newest training step, from all ranks, in the order of the step's rows."""
        self._validation_groups: list[AnswerGroup] = []
        self._kl_sums: list[Tensor] = []

    def check(self, rows: Split) -> None:
        self._rewards.check([rows.index.row(number) for number in rows.numbers[:: len(rows) // CHECKED_ROWS + 1]])

    def callbacks(self) -> list[Callback]:
        return [DrawnAnswers(self)]

    def prepare(self, step: StepBatch, context: StepContext) -> StepBatch:
        """Sample and reward the answers, and return a step whose micro-batches train on them."""
        local_groups = self._sample_groups(step, context)
        groups = [group for of_rank in context.gather(local_groups) for group in of_rank]
        groups.sort(key=lambda group: group.position)
        answers = [answer for group in groups for answer in group.answers]
        step = replace(
            step,
            supervised_tokens=sum(len(self._trained_tokens(answer)) for answer in answers),
            tokens=sum(answer.prompt_tokens + len(_generated_tokens(answer)) for answer in answers),
        )
        if context.step is None:
            self._validation_groups += groups
            return step
        self.groups = groups
        return replace(step, micro_batches=self._micro_batches(local_groups, step, context))

    def _sample_groups(self, step: StepBatch, context: StepContext) -> list[AnswerGroup]:
        """Return a group for each prompt of this rank. If a reward function fails on any rank, all ranks raise."""
        generated, chat = context.generate(step), context.network.encoder.chat
        groups, problem = [], None
        try:
            for position, answers in generated.items():
                row = step.prompts[position]
                rewards = self._rewards(row, [with_calls(chat, row, answer) for answer in answers], context.step)
                groups.append(AnswerGroup(position, answers, rewards))
        except UserError as error:
            problem = str(error)
        context.stop_if(problem)
        return groups

    def _trained_tokens(self, answer: Generation) -> list[int]:
        return _generated_tokens(answer) if answer.finished or self.settings.objective.train_cut_answers else []

    def _micro_batches(self, groups: list[AnswerGroup], step: StepBatch, context: StepContext) -> list[MicroBatch]:
        has_kl_penalty = self.settings.objective.needs_reference
        answers = []
        for group in groups:
            if group.has_equal_rewards and not has_kl_penalty:
                continue  # all its advantages are zero, and so is its gradient
            for answer, advantage in zip(group.answers, group.advantages(), strict=True):
                if tokens := self._trained_tokens(answer):
                    answers.append((group.position, tokens, advantage))
        batches = context.micro_batches(step, answers)
        if has_kl_penalty:
            for batch, reference in zip(batches, context.reference(batches), strict=True):
                batch.extras["reference"] = reference
        return batches

    def denominator(self, step: StepBatch) -> int:
        return max(step.supervised_tokens, 1)

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        losses = -to_device(batch.extras["advantages"], log_probs.device)  # [labels]
        if "reference" in batch.extras:
            ref_log_ratio = batch.extras["reference"] - log_probs
            kl = ref_log_ratio.exp() - ref_log_ratio - 1
            self._kl_sums.append(kl.detach().sum())
            losses = losses + self.settings.objective.effective_beta * kl
        ratio = (log_probs - log_probs.detach()).exp()  # its value is 1, and its gradient is that of log_probs
        return (losses * ratio).sum()

    def metrics(self, gather: Gather) -> dict[str, float]:
        is_validation = bool(self._validation_groups)
        groups = self._validation_groups if is_validation else self.groups
        self._validation_groups = []
        answers = [answer for group in groups for answer in group.answers]
        metrics = self._mean_rewards([reward for group in groups for reward in group.rewards])
        metrics["answer_tokens"] = fmean(len(_generated_tokens(answer)) for answer in answers)
        if is_validation:
            # The lowest loss must be the best. Subtracting from 0 keeps a reward of 0 from printing as -0.
            return metrics | {"loss": 0 - metrics["reward"]}
        if self.settings.objective.needs_reference:
            kl_sum = sum(gather(float(sum(self._kl_sums))))
            self._kl_sums = []
            metrics["kl"] = kl_sum / max(sum(len(self._trained_tokens(answer)) for answer in answers), 1)
        return metrics | {
            "reward_spread": fmean(stdev(group.totals) for group in groups),
            "equal_groups": fmean(group.has_equal_rewards for group in groups),
            "answers_cut": fmean(not answer.finished for answer in answers),
            "redrawn_tokens": sum(answer.redrawn for answer in answers),
        }

    def _mean_rewards(self, rewards: list[Rewarded]) -> dict[str, float]:
        """Return the mean of the total reward and, if there are several reward functions, of each one."""
        means = {"reward": fmean(reward.total for reward in rewards)}
        if len(self._rewards.names) > 1:
            for name in self._rewards.names:
                if values := [reward.parts[name] for reward in rewards if name in reward.parts]:
                    means[f"reward/{name}"] = fmean(values)
        for name in dict.fromkeys(name for reward in rewards for name in reward.logged):
            means[f"logged/{name}"] = fmean(reward.logged[name] for reward in rewards if name in reward.logged)
        return means


def _generated_tokens(answer: Generation) -> list[int]:
    """Return the answer's token ids, followed by its end token if it has one."""
    return answer.token_ids if answer.end_token is None else [*answer.token_ids, answer.end_token]
