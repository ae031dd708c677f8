"""Writes the text of the model card for a run's result or for its export."""

from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import ModelCard, ModelCardData

from vlm_finetune.config import Settings
from vlm_finetune.config.mix import mix_components
from vlm_finetune.config.sharing import is_hub_id, public_name
from vlm_finetune.data.encoding.box_format import CONVENTIONS
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.engine.generation.decode_state import Vocabulary
from vlm_finetune.models.precision import precision_name
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.runs.card_images import preparation_code, server_warning
from vlm_finetune.utils.terminal import counted

_CHAT = """\
inputs = processor.apply_chat_template(
    [{{"role": "user", "content": {content}}}],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
)"""
_SERVING = """
This adapter also changes the vision side. A server that applies adapters to the language model alone, as vLLM does by
default, refuses it or gives other answers. Give such a server the merged model that `vlm-finetune export` writes.
"""
_PLAIN = 'inputs = processor(question, return_tensors="pt")'


class Usage(NamedTuple):
    """Contains the card's instructions for exported files that a library other than transformers loads."""

    library: str
    precision: str
    markdown: str


def model_card(
    spec: ModelSpec,
    settings: Settings,
    dtype: torch.dtype,
    steps: int | None,
    exported: bool,
    usage: Usage | None = None,
    boxes: str | None = None,
    has_custom_rates: bool = False,
    is_model_labelled: bool = False,
) -> ModelCard:
    """Return the model card of a run's result or, with `exported`, of its export.

    The card contains no local path. The user's text appears only as Python literals in code blocks, where no Markdown
    applies. `has_custom_rates` says that the user's code set the learning rates, so that --lr does not describe them.
    """
    model = settings.model
    is_adapter = not (model.full or exported)
    base = model.name if exported else spec.name
    # An export of a whole model is loaded from the run folder, so only its settings know the base model's commit.
    has_saved_commit = bool(model.revision) and not (Path(base).is_absolute() or Path(base).is_dir())
    is_on_hub = bool(spec.commit) or has_saved_commit or is_hub_id(base)
    commit = (spec.commit or model.revision) if is_on_hub else None
    base = base if is_on_hub else public_name(base)
    metadata = ModelCardData(
        base_model=base if is_on_hub else None,
        library_name=usage.library if usage else "peft" if is_adapter else "transformers",
        pipeline_tag="image-text-to-text" if spec.reads_images else "text-generation",
        tags=["lora", "vlm-finetune"] if is_adapter else ["vlm-finetune"],
    )
    revision = f", revision={commit!r}" if commit else ""
    trust = ", trust_remote_code=True" if model.trust_remote_code else ""
    loader, processor, here = spec.auto_class.__name__, spec.processor_class.__name__, '"path/to/this/folder"'
    imports, loading = "", f"{loader}.from_pretrained({here}{trust})"
    if is_adapter:
        imports = "from peft import PeftModel\n"
        changes = spec.family.config_changes(spec.processor, spec.config)
        options = revision + trust + "".join(f", {name}={value!r}" for name, value in changes.items())
        source = repr(base) if is_on_hub else '"path/to/the/base/model"'
        loading = f"PeftModel.from_pretrained({loader}.from_pretrained({source}{options}), {here})"
    start = f"started from   {public_name(model.init_from)!r}\n" if model.init_from else ""
    # A run may upload its result. An export stays on this machine, and its example needs the prompt.
    training = _training(settings, steps, boxes, has_custom_rates, with_prompt=exported or settings.hub.card_prompt)
    if is_model_labelled:
        training += "answers        model-labelled, with any corrections that were made to them\n"
    preparation = preparation_code(spec, has_processor=usage is None)
    warning = server_warning(spec.processor)
    load_image = "from transformers.image_utils import load_image\n" if exported and preparation else ""
    code = f"""\
```python
{imports}from transformers import {loader}, {processor}
{load_image}
model = {loading}
processor = {processor}.from_pretrained({here}{trust})
{_apart(preparation)}{_answering(spec, settings, bool(preparation)) if exported else ""}```"""
    if usage:
        code = usage.markdown + (f"\n\n```python\n{preparation}```" if preparation else "")
    return ModelCard(f"""---
{metadata.to_yaml()}
---

# {"LoRA adapter" if is_adapter else "Fine-tuned model"}

Made with vlm-finetune. The chat template and any image budget are those of training. The base model's licence applies.

```text
base model     {base!r}{revision}
trained        {_trained(settings)}{", merged" if exported and not model.full else ""}
{start}{training}precision      {usage.precision if usage else precision_name(dtype)}
```

{code}
{_apart(warning)}{_SERVING if is_adapter and (model.trains_connector or model.train_vision) else ""}""")


def _apart(text: str) -> str:
    """Return a text between blank lines, or "" for no text."""
    return f"\n{text.strip()}\n\n" if text else ""


def _training(
    settings: Settings, steps: int | None, boxes: str | None, has_custom_rates: bool, with_prompt: bool
) -> str:
    """Return the card's lines about the data and the training, which are unknown for a folder without its run."""
    data = settings.data
    if not data.dataset:
        return ""
    text = ""
    for dataset in (component.data for component in mix_components(data)):
        weight = f", weight {dataset.weight:g}" if dataset.weight else ""
        text += f"dataset        {public_name(str(dataset.dataset))!r}, split {dataset.split!r}{weight}\n"
        if with_prompt:
            text += f"prompt         {dataset.prompt!r}\n"
    if objective := settings.objective.describe_for_card():
        text += f"objective      {objective}\n"
    rates = "learning rates set by custom code" if has_custom_rates else f"peak learning rate {settings.learning_rate}"
    if settings.optimizer.vision_lr is not None and not has_custom_rates:
        rates += f", and {settings.optimizer.vision_lr} for the vision side"
    text += f"training       {steps} steps of {data.gbs} rows, {rates}\n"
    if with_prompt and data.tools:
        text += f"tools          {data.tools!r}\n"
    if boxes:
        text += f"boxes          {CONVENTIONS[boxes].description}\n"
    return text


def _trained(settings: Settings) -> str:
    """Return the card's description of which weights were trained."""
    model, lora = settings.model, settings.lora
    if model.full and not model.freeze_vision:
        return "all weights"
    weights = "the language model" if model.full else f"LoRA of rank {lora.rank}, alpha {lora.alpha}"
    frozen = f", over {model.quantisation} weights" if model.quantisation_flag else ""
    count = model.train_vision_layers
    layers = f", with {counted(count, 'layer')} at the end of the vision tower" if count else ""
    connector = ", and the connector" if model.trains_connector else ""
    return weights + layers + connector + frozen


def _answering(spec: ModelSpec, settings: Settings, prepares_images: bool) -> str:
    """Return the card's example code that asks the model a question.

    Only an export's card has it, because only an export's generation config is greedy and stops at the end of a turn.
    """
    image = '"image": prepare(load_image("image.png"), processor)' if prepares_images else '"path": "image.png"'
    parts = [f'{{"type": "image", {image}}}', '{"type": "text", "text": question}']
    ordered = parts[::-1] if settings.data.prompt_first else parts
    content = f"[{', '.join(ordered)}]" if spec.reads_images else "question"
    start = "1" if spec.is_seq2seq else 'inputs["input_ids"].shape[1] '
    framing = sorted(Vocabulary(RowEncoder(spec), reasons=False).framing)
    return f"""question = {settings.data.prompt or "Your question"!r}
{_CHAT.format(content=content) if spec.processor.chat_template else _PLAIN}
tokens = model.generate(**inputs)[0, {start}:].tolist()
# Only end and padding tokens are left out. Other special tokens, such as a box's, are part of the answer.
print(processor.decode([token for token in tokens if token not in {framing}]).strip())
"""
