"""Makes the default recipe, and builds validated settings from a recipe."""

from typing import Any, TypeAlias

import fiddle as fdl

from vlm_finetune.config import Settings
from vlm_finetune.config.recipe.components import CODE_SETTINGS, code_in, load_component
from vlm_finetune.config.section import OpenSection, Section
from vlm_finetune.utils.errors import UserError, first_line, raise_together

Recipe: TypeAlias = fdl.Config


def default_recipe() -> Recipe:
    """Return a fiddle config with the default of every setting. A recipe changes what it needs, and returns it."""
    return _defaults(Settings)


def _defaults(section: type[Section]) -> Recipe:
    values = {name: declared.default for name, declared in section.declared().items()}
    children = {name: _defaults(child) for name, child in section.subsections().items()}
    return fdl.Config(section.collect if issubclass(section, OpenSection) else section, **values, **children)


def is_recipe(value: Any) -> bool:
    """Return whether `value` is a fiddle config of `Settings`."""
    return isinstance(value, fdl.Config) and fdl.get_callable(value) is Settings


def check_sections(recipe: Recipe) -> None:
    """Raise a `UserError` if the recipe has replaced a whole section, as `config.optimizer = fdl.Partial(...)` does."""
    for name, value in fdl.ordered_arguments(recipe).items():
        section = Settings.subsections().get(name)
        if section is None or _is_config_of(value, section):
            continue
        code = [f"config.{path}" for path in CODE_SETTINGS if path.startswith(f"{name}.")]
        advice = f" Assign your own code to {' or '.join(code)}." if code else ""
        example = f"config.{name}.{next(iter(section.declared()))}"
        raise UserError(
            f"The recipe replaces config.{name}, which is a group of settings such as {example}. "
            f"Set them one by one.{advice}"
        )


def _is_config_of(value: Any, section: type[Section]) -> bool:
    """Return whether `value` is a fiddle config that calls the class `section`, or its method `collect`."""
    target = fdl.get_callable(value) if isinstance(value, fdl.Config) else None
    return getattr(target, "__self__", target) is section


def build_settings(recipe: Recipe, check_conflicts: bool = True) -> Settings:
    """Build the settings of a recipe, and raise a `UserError` that lists all invalid values.

    Args:
        recipe: The recipe, which is not changed.
        check_conflicts: False for a caller that reports the conflicts itself, together with further problems.
    """
    check_sections(recipe)
    components = {path: load_component(path, given) for path, given in code_in(recipe).items()}
    try:
        settings: Settings = fdl.build(_without(recipe, list(components)))
    except (TypeError, ValueError, ImportError) as error:  # from a logger or callback that the recipe configures
        raise UserError(f"The recipe cannot be built: {first_line(error)}") from error
    for path, component in components.items():
        settings.assign(path, component.value)
    raise_together(settings.value_problems())
    if check_conflicts:
        raise_together(settings.conflicts())
    return settings


def _without(recipe: Recipe, paths: list[str]) -> Recipe:
    """Return a shallow copy of the recipe in which the settings at `paths` are None."""
    for path in paths:
        section, name = path.split(".")
        recipe = fdl.copy_with(recipe, **{section: fdl.copy_with(getattr(recipe, section), **{name: None})})
    return recipe
