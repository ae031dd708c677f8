"""The settings that a run takes over from the run or the adapter that it starts from."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource, refuse_code_of_base
from vlm_finetune.config.model import LoraSettings
from vlm_finetune.config.recipe.building import Recipe, build_settings
from vlm_finetune.config.recipe.loading import saved_settings
from vlm_finetune.config.recipe.overrides import set_value
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.utils.errors import UserError, raise_together

_HABITS = (
    "model.max_image_tokens",
    "model.family_table",
    "model.template_date",
    "model.always_append_eos",
    "data.prompt",
    "data.system",
    "data.tools",
    "data.prompt_first",
    "data.video_frames",
)
_QUANTISATION = ("model.use_4bit", "model.use_8bit", "model.quant_type", "model.nested_quant")
_SHAPE = ("lora.rank", "lora.alpha", "lora.targets", "lora.modules", "model.train_vision", "model.train_connector")
_OWN_NAMES = {"r": "rank", "lora_alpha": "alpha", "target_modules": "modules"}
_NO_SHAPE = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_type", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"),
)


def inherit(recipe: Recipe, named: set[str]) -> None:
    """What the command has `named` stays as it is, and so does what the recipe has changed from its default."""
    own = build_settings(recipe, check_conflicts=False)
    assert own.model.init_from
    start = InitSource.find(own.model.init_from)
    earlier = _of_run(start, start.run) if start.run else _of_adapter(start)
    given = named | {path for path, each in DECLARED.items() if attrgetter(path)(own) != each.default}
    given |= {f"lora.{name}" for name in own.lora.extra}
    paths = list(_HABITS)
    if "model.name" not in given or own.model.name == earlier.model.name:
        paths += ["model.name", "model.revision"]
    if start.is_full:
        paths += ["model.full", "model.freeze_vision", "model.train_connector"]
        raise_together(_needs_full(start, own, given))
    elif not own.model.full:
        paths += [*_SHAPE, *(f"lora.{name}" for name in earlier.lora.extra)]
        paths += () if own.model.quantisation_flag else _QUANTISATION
        raise_together(_other_shapes(start, own, earlier, given))
    if own.objective.needs.generates:  # no row shows it whether the model is to reason
        paths += ["objective.reasoning"]
    for path in paths:
        if path not in given:
            set_value(recipe, path, _value(earlier, path))
    if not recipe.model.name:
        raise UserError(f"--init-from {start.name} names no base model. Pass --model.")
    if "model.name" not in given:
        refuse_code_of_base(recipe.model.name)


def _of_run(start: InitSource, run: Path) -> Settings:
    settings, sources = saved_settings(run / "recipe.json"), start.sources
    trained_in = Path(sources.get("working_directory", Path.cwd()))
    if trained_in != Path.cwd() and (base := trained_in / Path(settings.model.name).expanduser()).is_dir():
        settings.model.name = str(base)
    settings.model.revision = sources.get("base_commit") or settings.model.revision
    settings.data.system = settings.data.system or sources.get("system")
    settings.data.tools = settings.data.tools or sources.get("tools")
    settings.objective.reasoning = bool(sources.get("reasons"))
    return settings


def _of_adapter(start: InitSource) -> Settings:
    settings, config = Settings(), start.adapter_config
    if (kind := config.get("peft_type")) != "LORA":
        raise UserError(f"--init-from {start.name} is an adapter of type {kind}. Only LoRA can be trained on.")
    settings.model.name, settings.model.revision = config.get("base_model_name_or_path") or "", config.get("revision")
    # What is at PEFT's default is left out, so that an older PEFT takes the rest.
    shape = {key: value for key, value in config.items() if key not in _NO_SHAPE and not _is_default(key, value)}
    settings.lora = LoraSettings.collect(**{_OWN_NAMES.get(key, key): value for key, value in shape.items()})
    if isinstance(settings.lora.modules, list):
        settings.lora.modules.sort()  # PEFT saves a set
    problems = [*settings.value_problems(), *settings.lora.conflicts()]
    raise_together(f"--init-from {start.name} cannot be used: {problem}" for problem in problems)
    return settings


def _is_default(key: str, value: Any) -> bool:
    usual = {"bias": "none", "init_lora_weights": True}
    return value in (None, "", [], {}) or value is False or value == usual.get(key)


def _needs_full(start: InitSource, own: Settings, given: set[str]) -> Iterator[str]:
    asked = [path for path in sorted(given) if path.startswith("lora.")] + [own.model.quantisation_flag]
    for name in filter(None, [*asked, "model.full=false" * ("model.full" in given and not own.model.full)]):
        yield (
            f"{name} is for an adapter, and --init-from {start.name} has trained the whole model. "
            f"Drop it, or train a new adapter on those weights with --model {start.folder}."
        )


def _other_shapes(start: InitSource, own: Settings, earlier: Settings, given: set[str]) -> Iterator[str]:
    for path in sorted(given):
        if path in _SHAPE or (path.startswith("lora.") and path not in DECLARED):
            wanted, found = _value(own, path), _value(earlier, path)
            if wanted != found and (found is not None or not _is_default(path.removeprefix("lora."), wanted)):
                label = DECLARED[path].label if path in DECLARED else path
                has = "was trained without that setting" if found is None or found is False else f"has {found}"
                yield (
                    f"{label} is {wanted}, and the adapter of --init-from {start.name} {has}. An adapter keeps its "
                    "shape: drop the setting, or `export` the adapter and pass the result as --model."
                )


def _value(settings: Settings, path: str) -> Any:
    return attrgetter(path)(settings) if path in DECLARED else settings.lora.extra.get(path.removeprefix("lora."))
