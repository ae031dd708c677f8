"""The model card of an exported model."""

from pathlib import Path

import torch
from huggingface_hub import ModelCard, ModelCardData

from vlm_finetune.models.precision import precision_name
from vlm_finetune.saved_runs.saved_run import SavedRun

_CHAT = """\
inputs = processor.apply_chat_template(
    [{{"role": "user", "content": {content}}}],
    add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
)
tokens = model.generate(**inputs)[0, {start}:]"""
_PLAIN = 'tokens = model.generate(**processor(question, return_tensors="pt"))[0]'


def export_card(run: SavedRun, dtype: torch.dtype) -> ModelCard:
    """The user's text stands only as Python literals in code blocks, where no Markdown applies."""
    settings, spec = run.settings, run.spec
    base, is_vision = settings.model.name, spec.reads_images
    metadata = ModelCardData(
        base_model=None if Path(base).is_dir() or Path(base).is_absolute() else base,
        library_name="transformers",
        pipeline_tag="image-text-to-text" if is_vision else "text-generation",
        tags=["vlm-finetune"],
    )
    parts = ['{"type": "image", "path": "image.png"}', '{"type": "text", "text": question}']
    content = f"[{', '.join(parts[::-1] if settings.data.prompt_first else parts)}]" if is_vision else "question"
    start = "" if spec.is_seq2seq else 'inputs["input_ids"].shape[1] '
    generation = _CHAT.format(content=content, start=start) if spec.processor.chat_template else _PLAIN
    loader, processor = spec.auto_class.__name__, "AutoProcessor" if is_vision else "AutoTokenizer"
    commit = spec.commit or (metadata.base_model and settings.model.revision)
    revision = f", revision={commit!r}" if commit else ""
    here = '"path/to/this/folder"' + ", trust_remote_code=True" * settings.model.trust_remote_code
    return ModelCard(f"""---
{metadata.to_yaml()}
---

# Fine-tuned model

Trained with vlm-finetune. The chat template and any image budget are those of training, and decoding is greedy. The
base model's licence applies.

```text
base model     {base!r}{revision}
dataset        {settings.data.dataset!r}, split {settings.data.split!r}
trained        {"full weights" if run.is_full else f"LoRA of rank {settings.lora.rank}, merged"}
steps          {run.step or run.summary.get("steps")} of {settings.data.gbs} rows
weights        {precision_name(dtype)}
```

```python
from transformers import {loader}, {processor}

model = {loader}.from_pretrained({here})
processor = {processor}.from_pretrained({here})
question = {settings.data.prompt or "Your question"!r}
{generation}
print(processor.decode(tokens, skip_special_tokens=True).strip())
```
""")
