"""Writes what a run is for: the adapter, its processor and a model card."""

from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData
from lightning import Trainer

from vlm_finetune.config import Settings
from vlm_finetune.fast.network import Network
from vlm_finetune.files import staged_folder
from vlm_finetune.models.precision import precision_name
from vlm_finetune.models.spec import AUTO_CLASSES


def save_result(network: Network, settings: Settings, folder: Path, trainer: Trainer) -> None:
    if trainer.is_global_zero:
        weights = {
            name: value.detach().cpu() for name, value in network.model.named_parameters() if value.requires_grad
        }
        with staged_folder(folder) as staged:
            network.model.save_pretrained(staged, state_dict=weights, save_embedding_layers=False)
            network.encoder.spec.processor.save_pretrained(staged)
            _model_card(network, settings, trainer.global_step).save(staged / "README.md")
    trainer.strategy.barrier()


def _model_card(network: Network, settings: Settings, steps: int) -> ModelCard:
    spec, lora = network.encoder.spec, settings.lora
    metadata = ModelCardData(
        base_model=None if Path(spec.name).is_dir() else spec.name,
        library_name="peft",
        pipeline_tag="image-text-to-text" if spec.kind == "vision" else "text-generation",
        tags=["lora", "vlm-finetune"],
    )
    loader = AUTO_CLASSES[spec.kind]
    return ModelCard(f"""---
{metadata.to_yaml()}
---

# LoRA adapter

Trained with vlm-finetune. The processor in this folder has the image budget that the adapter was trained with.

```text
base model     {spec.name!r}
dataset        {settings.data.dataset!r}, split {settings.data.split!r}
prompt         {settings.data.prompt!r}
LoRA           rank {lora.rank}, alpha {lora.alpha}
training       {steps} steps of {settings.data.gbs} rows, peak learning rate {settings.learning_rate}
precision      {precision_name(network.dtype)}
```

```python
from peft import PeftModel
from transformers import {loader}, AutoProcessor

model = PeftModel.from_pretrained({loader}.from_pretrained({spec.name!r}), "path/to/this/folder")
processor = AutoProcessor.from_pretrained("path/to/this/folder")
```
""")
