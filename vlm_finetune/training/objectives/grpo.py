"""Group relative policy optimization: draws several answers to a prompt, and raises those with the better rewards."""

from dataclasses import dataclass, replace
from statistics import fmean, stdev

import torch
from torch import Tensor

from vlm_finetune.config import Settings
from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.data.encoding.branches import continued
from vlm_finetune.data.encoding.replies import with_calls
from vlm_finetune.data.groups import answer_passes
from vlm_finetune.data.row import Generation
from vlm_finetune.data.splits import Split
from vlm_finetune.data.steps import fillers
from vlm_finetune.engine.generation.generator import Generator, Sampling
from vlm_finetune.metrics.rewards import CHECKED_ROWS, Rewarded, Rewards
from vlm_finetune.training.objectives.base import Gather, Learner, Objective
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import seed_of
from vlm_finetune.utils.ranks import to_device

_LEAST_SPREAD = 1e-4


@dataclass(frozen=True)
class Drawn:
    """One prompt's answers."""

    place: int
    """Among the step's rows."""
    answers: list[Generation]
    rewards: list[Rewarded]

    @property
    def totals(self) -> list[float]:
        return [reward.total for reward in self.rewards]

    @property
    def is_equal(self) -> bool:
        return len(set(self.totals)) == 1

    def advantages(self) -> list[float]:
        mean, spread = fmean(self.totals), stdev(self.totals)
        return [(total - mean) / (spread + _LEAST_SPREAD) for total in self.totals]


class Grpo(Objective):
    """One update for each draw, so the policy that drew is the one that is trained, and nothing is clipped."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._rewards = Rewards(settings.objective.named_rewards)
        self.drawn: list[Drawn] = []
        """Of the newest training step, from all ranks, in the order of its rows."""
        self._validated: list[Drawn] = []
        self._divergences: list[Tensor] = []

    def check(self, rows: Split) -> None:
        self._rewards.check([rows.index.row(number) for number in rows.numbers[:: len(rows) // CHECKED_ROWS + 1]])

    def prepare(self, step: StepBatch, learner: Learner) -> StepBatch:
        own = self._draw(step, learner)
        groups = sorted((group for each in learner.gather(own) for group in each), key=lambda group: group.place)
        answers = [answer for group in groups for answer in group.answers]
        step = replace(
            step,
            supervised_tokens=sum(len(self._taught(answer)) for answer in answers),
            tokens=sum(answer.prompt_tokens + len(_written(answer)) for answer in answers),
        )
        if learner.step is None:
            self._validated += groups
            return step
        self.drawn = groups
        return replace(step, micro_batches=self._passes(own, step, learner))

    def _draw(self, step: StepBatch, learner: Learner) -> list[Drawn]:
        """Validation takes one greedy answer, as `predict` would."""
        own, rows = self.settings.objective, list(step.prompts.values())
        count, temperature = (own.generations, own.temperature) if learner.step else (1, 0.0)
        seeds = [seed_of(self.settings.seed, learner.step, place) for place in step.prompts]
        generator = Generator(learner.network, learner.in_lockstep, self.settings.evaluation.batch_size * count)
        answers = generator.sample(rows, Sampling(own.max_new_tokens, temperature), count, seeds)
        problem, rewards = None, []
        try:
            chat = learner.network.encoder.chat
            rewards = [
                self._rewards(row, [with_calls(chat, row, answer) for answer in group], learner.step)
                for row, group in zip(rows, answers, strict=True)
            ]
        except UserError as error:
            problem = str(error)
        learner.stop_if(problem)
        return list(map(Drawn, step.prompts, answers, rewards))

    def _taught(self, answer: Generation) -> list[int]:
        return _written(answer) if answer.finished or self.settings.objective.train_cut_answers else []

    def _passes(self, groups: list[Drawn], step: StepBatch, learner: Learner) -> list[MicroBatch]:
        own, encoder, collator = self.settings.objective, learner.network.encoder, learner.network.collator()
        rows, advantages = [], []
        for group in (group for group in groups if own.needs_reference or not group.is_equal):
            prompt = encoder.encode_prompt(step.prompts[group.place])
            for answer, advantage in zip(group.answers, group.advantages(), strict=True):
                if tokens := self._taught(answer):
                    rows.append(continued(prompt, tokens, encoder))
                    advantages.append(advantage)
        batches = []
        for members in answer_passes(rows, step.limits):
            batch = replace(collator([rows[cost.number] for cost in members]), temperature=own.temperature)
            by_row = torch.tensor([advantages[cost.number] for cost in members])
            batch.extras["advantages"] = by_row.repeat_interleave(torch.tensor(batch.labels.sizes))
            batches.append(batch)
        if self.settings.trainer.shards or learner.in_lockstep:  # without a pass, shards would miss their update
            batches += fillers(collator, encoder, max(1, *learner.gather(len(batches))) - len(batches))
        for batch, reference in zip(batches, learner.reference(batches) if own.needs_reference else [], strict=False):
            batch.extras["reference"] = reference
        return batches

    def denominator(self, step: StepBatch) -> int:
        return max(step.supervised_tokens, 1)

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        losses = -to_device(batch.extras["advantages"], log_probs.device)
        if "reference" in batch.extras:
            behind = batch.extras["reference"] - log_probs
            divergence = behind.exp() - behind - 1
            self._divergences.append(divergence.detach().sum())
            losses = losses + self.settings.objective.effective_beta * divergence
        return (losses * (log_probs - log_probs.detach()).exp()).sum()  # that factor is 1, with the policy's gradient

    def metrics(self, gather: Gather) -> dict[str, float]:
        groups, is_validation, self._validated = self._validated or self.drawn, bool(self._validated), []
        answers = [answer for group in groups for answer in group.answers]
        rewards = [reward for group in groups for reward in group.rewards]
        metrics = {"reward": fmean(reward.total for reward in rewards)}
        for name in self._rewards.names if len(self._rewards.names) > 1 else []:
            if values := [reward.parts[name] for reward in rewards if name in reward.parts]:
                metrics[f"reward/{name}"] = fmean(values)
        metrics["answer_tokens"] = fmean(len(_written(answer)) for answer in answers)
        if is_validation:
            return metrics | {"loss": 0 - metrics["reward"]}  # so that the lowest is the best, and 0 has no sign
        if self.settings.objective.needs_reference:
            divergence, self._divergences = sum(gather(float(sum(self._divergences)))), []
            metrics["kl"] = divergence / max(sum(len(self._taught(answer)) for answer in answers), 1)
        return metrics | {
            "reward_spread": fmean(stdev(group.totals) for group in groups),
            "equal_groups": fmean(group.is_equal for group in groups),
            "answers_cut": fmean(not answer.finished for answer in answers),
            "redrawn_tokens": sum(answer.redrawn for answer in answers),
        }


def _written(answer: Generation) -> list[int]:
    return answer.token_ids if answer.end_token is None else [*answer.token_ids, answer.end_token]
