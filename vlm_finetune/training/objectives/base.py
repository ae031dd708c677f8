"""Defines the base class of all objectives, and what the training loop offers an objective before each step.

To add a loss, subclass `Objective`, declare its `needs`, and write `loss`. Then give the class to `objective.factory`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from lightning import Callback
from torch import Tensor

from vlm_finetune.config import Settings
from vlm_finetune.config.objective import ObjectiveNeeds
from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.data.encoding.branches import continued
from vlm_finetune.data.passes import answer_passes
from vlm_finetune.data.row import Generation
from vlm_finetune.data.splits import Split
from vlm_finetune.data.steps import fillers
from vlm_finetune.engine.generation.generator import Generator, Sampling
from vlm_finetune.engine.network import Network
from vlm_finetune.training.distributed.parallelism import Parallelism
from vlm_finetune.training.distributed.reference import StartingWeights
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import seed_of
from vlm_finetune.utils.ranks import AgreedUserError, first_problem, gather

Gather = Callable[[Any], list[Any]]
"""A function that takes this rank's value, and returns the values of all ranks."""


class Objective:
    """An objective turns the log-probabilities of the labels into a loss.

    A step's loss is the sum of `loss` over all micro-batches of all ranks, divided by `denominator`. Because `loss`
    returns a sum and never a mean, the result does not depend on how the rows are shared out.

    In each step, the training loop calls `prepare`, then `denominator`, then `loss` for each micro-batch, and then
    `metrics`. A validation makes the same calls, but calls `metrics` only after its last step.
    """

    needs: ClassVar[ObjectiveNeeds | None] = None
    """The kind of rows, and whether there is a reference model. None means the needs of `objective.name`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def describe(self) -> str:
        """Return a short description of a user's objective, for the plan and the model card."""
        return type(self).__name__

    def check(self, rows: Split) -> None:
        """Raise a `UserError` if the training rows would make a step fail. This runs before any weights are loaded."""

    def callbacks(self) -> list[Callback]:
        """Return the Lightning callbacks that belong to this objective. They run on every rank."""
        return []

    def prepare(self, step: StepBatch, context: "StepContext") -> StepBatch:
        """Do the work that needs the model but no gradient, and return the step to train on.

        Put what `loss` will need, such as the reference model's log-probabilities, into each micro-batch's `extras`.
        """
        return step

    def denominator(self, step: StepBatch) -> int:
        """Return the number that the step's summed loss is divided by, which must be the same on every rank.

        The default is the number of labels in the whole step. `len(step.row_numbers)` gives a mean over rows or pairs.
        """
        return step.supervised_tokens

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        """Return the summed loss of one micro-batch, as a scalar tensor.

        Args:
            log_probs: Shape [labels]. The log-probability of each label, row after row.
                `batch.labels.by_row(log_probs)` splits it into one tensor for each row.
            batch: The micro-batch. A pair is two rows, with the chosen answer first.
        """
        raise NotImplementedError

    def metrics(self, gather: Gather) -> dict[str, float]:
        """Return the metrics of the steps since the last call, over all ranks. They go to the log and the loggers."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must keep for a resume, as tensors and plain values. Only rank 0's is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. `state` also has the training loop's own entries."""


@dataclass
class StepContext:
    """Lets `Objective.prepare` use the model as it is at the start of a step.

    The ranks communicate in its methods, so call each method on every rank or on none.
    """

    settings: Settings
    network: Network
    parallelism: Parallelism
    starting_weights: StartingWeights | None
    step: int | None
    """The number of the optimizer step, from 1. It is None in a validation."""

    @property
    def in_lockstep(self) -> bool:
        """Return whether the weights are sharded, so that all ranks must run the same number of forward passes."""
        return self.parallelism.in_lockstep

    def gather(self, value: Any) -> list[Any]:
        """Return the `value` of every rank, in the order of the ranks."""
        return gather(value)

    def stop_if(self, problem: str | None) -> None:
        """Raise a `UserError` on all ranks if any rank passes an error message."""
        problem = first_problem(problem)
        if problem:
            raise AgreedUserError(problem)

    def reference(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Return the starting model's log-probabilities of the labels: a tensor of shape [labels] for each batch."""
        if self.starting_weights is None:
            raise UserError(
                "The objective asks for the reference model. Give it needs = ObjectiveNeeds(reference=True)."
            )
        with self.starting_weights.in_place(), self.network.evaluating(), self.network.passes():
            return [self.network(batch) for batch in batches]

    def generate(self, step: StepBatch) -> dict[int, list[Generation]]:
        """Return the model's answers to this rank's prompts, under the keys of `step.prompts`.

        Training samples `objective.generations` answers to each. A validation takes one greedy answer, like `predict`.
        """
        objective = self.settings.objective
        count, temperature = (objective.generations, objective.temperature) if self.step else (1, 0.0)
        seeds = [seed_of(self.settings.seed, self.step, position) for position in step.prompts]
        generator = Generator(self.network, self.in_lockstep, self.settings.evaluation.batch_size * count)
        sampling = Sampling(objective.max_new_tokens, temperature)
        answers = generator.sample(list(step.prompts.values()), sampling, count, seeds)
        return dict(zip(step.prompts, answers, strict=True))

    def micro_batches(self, step: StepBatch, answers: Sequence[tuple[int, list[int], float]]) -> list[MicroBatch]:
        """Return the micro-batches that train on generated answers.

        Each answer is given as its prompt's key in `step.prompts`, its token ids, and its advantage. In each
        micro-batch, `extras["advantages"]` has shape [labels], and repeats an answer's advantage for all its tokens.
        """
        encoder, collator = self.network.encoder, self.network.collator()
        positions = dict.fromkeys(position for position, _, _ in answers)
        prompts = {position: encoder.encode_prompt(step.prompts[position]) for position in positions}
        rows = [continued(prompts[position], tokens, encoder) for position, tokens, _ in answers]
        batches = []
        for members in answer_passes(rows, step.limits):
            batch = collator([rows[member.number] for member in members])
            batch = replace(batch, temperature=self.settings.objective.temperature)
            advantages = torch.tensor([answers[member.number][2] for member in members])
            batch.extras["advantages"] = advantages.repeat_interleave(torch.tensor(batch.labels.sizes))
            batches.append(batch)
        if self.settings.trainer.shards or self.in_lockstep:  # without a pass, a rank's shards would miss their update
            batches += fillers(collator, encoder, max(1, *gather(len(batches))) - len(batches))
        return batches
