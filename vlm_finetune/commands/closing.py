"""What follows the last step: the result, the summary, and what to type next."""

import shlex
from collections.abc import Iterator

from vlm_finetune.commands.summary import write_summary
from vlm_finetune.data.sources import PARCELS
from vlm_finetune.evaluation.comparison import Rivals, adapter_switches_off, compare
from vlm_finetune.evaluation.report import build_report, show_answers, show_scores
from vlm_finetune.models.loading import trains_vision
from vlm_finetune.terminal import counted, say
from vlm_finetune.training.module import FinetuneModule
from vlm_finetune.training.recorder import RunRecorder
from vlm_finetune.training.sources import training_subjects

SHOWN_ANSWERS = 8
PROGRAM = "python -m vlm_finetune"


def finish(module: FinetuneModule, recorder: RunRecorder) -> None:
    """On every rank."""
    settings, trainer, run = module.settings, module.trainer, recorder.run
    result = run.model if getattr(settings.model, "full", False) else run.adapter
    module.save(result)
    summary = write_summary(module, recorder)
    if settings.evaluation.compare:
        _compare(module)
    if trainer.is_global_zero:
        say(f"\nDone: {counted(summary['steps'], 'step')} in {summary['train_seconds']:,.0f} s.", "bold")
        say(f"The {result.name} is in {result}. Its README.md shows how to load it.")
        say("Next:")
        for command in _next_commands(module, recorder):
            say(f"  {PROGRAM} {command}")


def _compare(module: FinetuneModule) -> None:
    """Every rank answers every row, which keeps sharded weights in step."""
    (train, validation), network, settings = module.data.splits, module.network, module.settings
    if validation is None or not adapter_switches_off(settings):
        return  # `evaluate` loads the base model afresh, and the closing text names it
    module.to(module.trainer.strategy.root_device)
    rivals = Rivals(network, share_features=not trains_vision(network.base))
    comparison = compare(rivals, validation, settings.evaluation, with_loss=False)
    if module.trainer.is_global_zero and any(row.answer is not None for row in comparison.rows):
        show_answers(comparison, SHOWN_ANSWERS)
        show_scores(build_report(comparison, training_subjects(train)))


def _next_commands(module: FinetuneModule, recorder: RunRecorder) -> Iterator[str]:
    run = shlex.quote(str(recorder.run.path))
    yield f"evaluate {run}" + ("" if module.data.splits[1] else " --dataset unseen.jsonl")
    if module.settings.data.dataset == PARCELS:
        yield "--dataset your-rows.jsonl --val-fraction 0.1"
