"""What follows the last step: the result, the summary, and what to type next."""

from vlm_finetune.commands.summary import write_summary
from vlm_finetune.evaluation.comparison import compare, show_comparison
from vlm_finetune.terminal import counted, say
from vlm_finetune.training.module import FinetuneModule
from vlm_finetune.training.recorder import RunRecorder


def finish(module: FinetuneModule, recorder: RunRecorder) -> None:
    """On every rank."""
    settings, trainer, run = module.settings, module.trainer, recorder.run
    module.save(run.adapter)
    summary = write_summary(module, recorder)
    if settings.evaluation.compare and (validation := module.data.splits[1]):
        module.to(trainer.strategy.root_device)
        comparison = compare(module.network, validation.rows(), settings.evaluation)
        if trainer.is_global_zero:
            show_comparison(comparison)
    if trainer.is_global_zero:
        say(f"\nDone: {counted(summary['steps'], 'step')} in {summary['train_seconds']:,.0f} s.", "bold")
        say(f"The adapter is in {run.adapter}. Its README.md shows how to load it.")
        say("Next, with rows of your own:\n  python -m vlm_finetune --dataset rows.jsonl --val-fraction 0.1")
