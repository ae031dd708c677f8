"""The lines of the plan that say what a run sends to W&B and to the Hub."""

from collections.abc import Iterator

from vlm_finetune.config import Settings
from vlm_finetune.utils.terminal import counted, visible


def upload_facts(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each service that the run sends something to."""
    result = "the model" if settings.model.full else "the adapter"
    if settings.wandb.project or settings.wandb.table_rows:
        yield "W&B", visible(_sent_to_wandb(settings, result))
    if settings.hub.repo:
        access = "private" if settings.hub.private else "public"
        prompt = "shows the prompt and the tools" if settings.hub.card_prompt else "shows no prompt"
        sent = f"{result}, its processor and a model card that {prompt}"
        yield "Hub", visible(f"The {access} repository {settings.hub.repo} gets {sent}. No rows or images are sent.")


def _sent_to_wandb(settings: Settings, result: str) -> str:
    wandb = settings.wandb
    if wandb.project:
        sent = f"the metrics, the settings and {result}" if wandb.artifact else "the metrics and the settings"
        always = f"The project {wandb.project} gets {sent}."
    else:
        always = "A WandbLogger in the recipe gets the metrics."
    if not wandb.table_rows:
        return f"{always} No images, rows or prompts are sent; to send some, pass --wandb-rows N."
    kinds = "validation rows and of training rows" if settings.objective.needs.generates else "validation rows"
    return (
        f"{always} With --wandb-rows, it also gets the prompt and tables of {kinds}: "
        f"up to {counted(wandb.table_rows, 'row')} each, with images, questions, references and answers."
    )
