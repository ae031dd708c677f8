"""What `tune` knows before its first trial."""

from vlm_finetune.commands.tune.task import survey
from vlm_finetune.config.recipe.resolving import named_paths, resolve_recipe


def task_of(keywords, base=None, **more):
    flags = {"--" + name.replace("_", "-"): value for name, value in (keywords | more).items()}
    flags |= {name: str(flags[name]) for name in ("--model", "--dataset")}
    return survey(resolve_recipe(base, flags, []), named_paths(flags, []))
