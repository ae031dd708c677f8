"""Writes the plan's notes and warnings: about --init-from, uploads, the model, the data and the speed."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

import torch
from peft import PeftModel
from PIL import Image
from torch import nn

from vlm_finetune.commands.check.statistics import scan_summaries
from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.config.mix import mix_components
from vlm_finetune.config.model import FAMILY_TABLE
from vlm_finetune.data.encoding.image_tokens import ImageTokens
from vlm_finetune.data.index.entries import MediaKind
from vlm_finetune.data.index.row_index import NO_IMAGE
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.anatomy import expert_weights
from vlm_finetune.models.families import family_of
from vlm_finetune.models.families.masks import mixer_type
from vlm_finetune.models.init_from import fill_adapter, with_adapter_merged
from vlm_finetune.models.loading import outline_base
from vlm_finetune.models.processing import image_token_count
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.runs.folder import SKIPPED_ROWS
from vlm_finetune.runs.provenance import is_model_labelled
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import counted, visible

SLOW_ON_CPU_TOKENS, FEW_TOKENS = 256, 64
_LEAST_HARMLESS_SCALE = 0.9


def start_facts(spec: ModelSpec, settings: Settings, outline: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield the plan's lines about --init-from. Raise if its weights do not fit the model, before any are loaded."""
    if not settings.model.init_from:
        return
    start, data = InitSource.find(settings.model.init_from), settings.data
    if spec.commit is None:  # A model from the Hub would have to be downloaded, so training checks it.
        refuse_other_base(spec, start)
    if isinstance(outline, PeftModel):
        fill_adapter(outline, start)
    elif not start.is_full:
        with torch.device("meta"):
            with_adapter_merged(outline_base(spec, settings.model), start)
    weights = "whole model" if start.is_full else "adapter"
    if settings.model.full and not start.is_full:
        weights += ", merged into the model"
    shown = [f"--max-image-tokens {spec.image_budget}"] if spec.reads_images else []
    shown += [f"{flag} {text!r}" for flag, text in (("--prompt", data.prompt), ("--system", data.system)) if text]
    yield "Start", "; ".join([f"{start.name} (its {weights})", *shown])
    if not start.sources:
        yield "Note", f"{start.name} has no record of its training: `evaluate` cannot tell which rows it has seen."
    if start.run is None:
        yield "Note", "Check that --model, --max-image-tokens, --prompt and --system are those that the adapter had."


def refuse_other_base(spec: ModelSpec, start: InitSource) -> None:
    """Raise a `UserError` if --model does not have the weights that the run behind --init-from started from."""
    expected = start.sources.get("base_weights")
    if expected and weights_signature(spec) != expected:
        raise UserError(
            f"--model {spec.name} does not have the weights that --init-from {start.name} was trained on. "
            "Leave --model and model.revision out, or name a copy of that run's base model."
        )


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
    """Return sentences that say what W&B gets. `result` is "the model" or "the adapter"."""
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


def model_notes(spec: ModelSpec, settings: Settings, outline: nn.Module) -> Iterator[str]:
    """Yield notes about a model that does not train quite as the flags suggest."""
    model = settings.model
    todays_family = family_of(spec.config.model_type, spec.is_seq2seq)
    if spec.reads_images and model.family is None and type(spec.family) is not type(todays_family):
        yield (
            f"These settings are from before {spec.config.model_type} had an image budget, so none applies. "
            f"A new run gets it with --set model.family_table={FAMILY_TABLE}."
        )
    if spec.family.has_prefix:
        yield "This model reads its prompt both ways, so the loss covers a row's last answer and nothing before it."
    experts = expert_weights(outline)
    if not experts:
        return
    share = f"{sum(weight.numel() for weight in experts) / sum(weight.numel() for weight in outline.parameters()):.0%}"
    if model.quantisation_flag:
        yield f"{model.quantisation_flag} cannot quantise the experts, which are {share} of the weights."
    if model.full:
        yield "The routers are trained without their load-balancing loss, which would depend on the devices and --mbs."
    elif not settings.lora.extra.get("target_parameters"):
        yield f"LoRA leaves the experts ({share} of the weights) as they are. lora.target_parameters reaches them."


def group_warnings(data: FinetuneDataModule) -> Iterator[str]:
    """Yield a warning for each dataset that has rows without a value in its --group-column."""
    for dataset in mix_components(data.settings.data):
        column, index = dataset.data.group_column, data.splits[0].parts[dataset.name].index
        if not column:
            continue
        ungrouped = index.rows_without_group()
        if len(ungrouped):
            yield (
                f"--group-column {column} is missing or empty in {counted(len(ungrouped), 'row')} of "
                f"{index.summary['source']}, first at {index.row(ungrouped[0]).location}. "
                "Only their images or their prompt link such rows to others."
            )


def data_notes(data: FinetuneDataModule) -> Iterator[str]:
    """Yield notes about the rows that the scan transformed, skipped or truncated, and about those with no image."""
    for summary in scan_summaries(data):
        source, transformed = summary["source"], summary.get("transform")
        if transformed:
            yield (
                f"Transformed: --transform read {counted(transformed['records'], 'record')} of {source}, "
                f"dropped {transformed['dropped']:,} and added {transformed['added']:,}."
            )
        if summary["bad_rows"] and data.settings.data.skip_bad_rows:
            yield f"Skipped: {counted(summary['bad_rows'], 'bad row')} of {source}. A run lists them in {SKIPPED_ROWS}."
        if summary["truncated_rows"]:
            yield f"Truncated: {counted(summary['truncated_rows'], 'row')} of {source}."
    train = data.splits[0]
    if is_model_labelled(train):
        yield "Model-labelled: the answers are predictions, so the run also learns the mistakes that nobody corrected."
    text_only = int((train.index.leading_images(train.numbers) == NO_IMAGE).sum())
    if 0 < text_only < len(train):
        yield f"Text alone: {counted(text_only, 'row')} without an image. An empty image cell makes such a row."


def speed_notes(data: FinetuneDataModule, device: str) -> Iterator[str]:
    """Yield notes about what will make the run slow: idle devices, and images with many tokens."""
    settings, train = data.settings, data.splits[0]
    ranks, rows = settings.trainer.world_size, min(data.sampler.batch_size, len(train))
    if rows < ranks:
        yield f"A step has {counted(rows, 'row')}, so {ranks - rows} of the {ranks} devices will idle. Raise --gbs."
    is_recurrent = mixer_type(data.encoder.spec.config.get_text_config()) == "linear_attention"
    if is_recurrent and device == "cuda" and not find_spec("fla"):
        yield "Linear attention runs on a slow kernel. For the fast one, pip install 'vlm-finetune[linear-attention]'."
    images, budget = data.encoder.image_tokens, data.encoder.spec.image_budget
    if images is None or not len(train.distinct_images()):
        return
    if data.encoder.meets_clips and data.encoder.video_tokens:
        return  # A video frame is not cut into tiles, so the count below would be too high.
    yield from _resolution_notes(data.encoder.spec, images, train)
    largest = images.most_per_image()
    if largest > budget:
        yield f"This model cannot go below {largest} tokens an image, which is over --max-image-tokens {budget}."
    elif device == "cpu" and largest > SLOW_ON_CPU_TOKENS:
        advice = (
            f"These images are small enough for --max-image-tokens {FEW_TOKENS}."
            if _lose_little(train, images, FEW_TOKENS / largest)
            else "A lower --max-image-tokens is faster, but shrinks the images. That suits photos, not small print."
        )
        yield f"An image takes up to {largest} tokens, which is slow on a CPU. {advice}"


def _resolution_notes(spec: ModelSpec, images: ImageTokens, split: Split) -> Iterator[str]:
    """Yield a note if the budget shrinks an image of the median size to less than half of the model's own tokens."""
    sizes = [size for size, count in split.image_sizes().items() for _ in range(count)]
    width, height, kind = sorted(sizes, key=lambda size: size[0] * size[1])[len(sizes) // 2]
    published = copy.copy(spec.processor)
    published.image_processor = spec.published_images
    if published.image_processor.to_dict() == spec.processor.image_processor.to_dict():
        return
    if kind == MediaKind.PDF_PAGE:
        scale = spec.family.page_scale(published, width, height)
        width, height = round(width * scale), round(height * scale)
    elif spec.has_builtin_family and images.budget_scale(width, height) >= _LEAST_HARMLESS_SCALE:
        return  # more tokens would only enlarge the image
    with suppress(ValueError):  # the published processor may refuse a shape that we would pad
        image = Image.new("RGB", (width, height))
        fitted = images.fitted(image)
        ours, own = image_token_count(images.processor_for(fitted.size), fitted), image_token_count(published, image)
        if 2 * ours < own:
            yield (
                f"A typical image gets {ours:,} tokens, where the model would use {own:,}. "
                "If small details matter, raise --max-image-tokens."
            )


def _lose_little(split: Split, images: ImageTokens, share: float) -> bool:
    """Return whether all of the split's images keep most of their pixels with this share of the image budget."""
    return all(
        kind != MediaKind.PDF_PAGE and images.budget_scale(width, height) * share**0.5 >= _LEAST_HARMLESS_SCALE
        for width, height, kind in split.image_sizes()
    )
