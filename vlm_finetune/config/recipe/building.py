"""From defaults to a recipe, and from a recipe to validated settings."""

from typing import TypeAlias

import fiddle as fdl

from vlm_finetune.config import Settings
from vlm_finetune.config.section import OpenSection, Section
from vlm_finetune.utils.errors import UserError, first_line, raise_together

Recipe: TypeAlias = fdl.Config


def default_recipe() -> Recipe:
    """A fiddle config that holds every default. A recipe changes what it needs and returns it."""
    return _defaults(Settings)


def _defaults(section: type[Section]) -> Recipe:
    values = {name: declared.default for name, declared in section.declared().items()}
    children = {name: _defaults(child) for name, child in section.subsections().items()}
    return fdl.Config(section.collect if issubclass(section, OpenSection) else section, **values, **children)


def build_settings(recipe: Recipe, check_conflicts: bool = True) -> Settings:
    """A caller that has problems of its own to report leaves the conflicts, and reports all together."""
    try:
        settings: Settings = fdl.build(recipe)
    except (TypeError, ValueError, ImportError) as error:  # from a logger or callback that the recipe configures
        raise UserError(f"The recipe cannot be built: {first_line(error)}") from error
    raise_together(settings.value_problems())
    if check_conflicts:
        raise_together(settings.conflicts())
    return settings
