"""The base and the tuned model on the same rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vlm_finetune.commands.evaluate.outputs import Answerer, Questions
from vlm_finetune.engine.generation.generator import answer_limit
from vlm_finetune.engine.network import Network
from vlm_finetune.metrics.outputs import Comparison
from vlm_finetune.utils.terminal import ProgressBar


@dataclass(frozen=True)
class BaseAndTuned:
    tuned: Network
    base: Network | None = None
    """None where the base model is the tuned one with its adapter switched off."""
    share_features: bool = True
    """False where the vision side was trained."""

    @contextmanager
    def base_network(self) -> Iterator[Network]:
        if self.base is not None:
            yield self.base
        else:
            with self.tuned.model.disable_adapter():
                yield self.tuned


def compare(models: BaseAndTuned, questions: Questions) -> Comparison:
    """Both models finish with a portion's images before the next, so that each image is encoded once."""
    limit = answer_limit(models.tuned.encoder, list(questions.asked.values()), questions.settings)
    with ProgressBar("Answering", 2 * len(questions.to_answer)) as bar:
        base = Answerer(models.base or models.tuned, questions, limit, bar)
        tuned = Answerer(models.tuned, questions, limit, bar)
        for places in questions.portions():
            models.tuned.images.begin_step(None)  # once stored, an image is not even decoded for its other passes
            tuned.answer(places)
            with models.base_network() as network:
                if not models.share_features:
                    network.images.begin_step(None)
                base.answer(places)
    return Comparison(questions.rows, base.outputs, tuned.outputs, limit)
