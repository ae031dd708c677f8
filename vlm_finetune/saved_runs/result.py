"""Writes what a run is for: the adapter or the whole model, its processor and a model card."""

import copy
from pathlib import Path

import torch
from huggingface_hub import ModelCard, ModelCardData
from lightning import Trainer
from torch import Tensor, nn
from transformers import GenerationConfig

from vlm_finetune.config import Settings
from vlm_finetune.distributed.sharding import reshard, whole_value
from vlm_finetune.files import staged_folder
from vlm_finetune.forward.network import Network
from vlm_finetune.models.lora import is_tuned
from vlm_finetune.models.portable_config import make_config_portable
from vlm_finetune.models.precision import precision_name


def save_result(network: Network, settings: Settings, folder: Path, trainer: Trainer) -> None:
    reshard(network)
    model, full = network.model, settings.model.full
    if full:
        weights = _gathered(model.state_dict(keep_vars=True), network.dtype, trainer)
    else:
        tuned = {name: value for name, value in model.named_parameters(remove_duplicate=False) if is_tuned(name, value)}
        weights = _gathered(dict(model.named_buffers()) | tuned, torch.float32, trainer)
    if trainer.is_global_zero:
        with staged_folder(folder) as staged:
            if full:
                _save_model(network, weights, staged)
            else:
                model.save_pretrained(staged, state_dict=weights, save_embedding_layers=False)
            network.encoder.spec.processor.save_pretrained(staged)
            _model_card(network, settings, trainer.global_step).save(staged / "README.md")
    trainer.strategy.barrier()


def _gathered(tensors: dict[str, Tensor], dtype: torch.dtype, trainer: Trainer) -> dict[str, Tensor]:
    """Whole tensors in rank 0's host memory, fetched one at a time. Tied weights stay one tensor."""
    whole: dict[int, Tensor] = {}
    for tensor in {id(tensor): tensor for tensor in tensors.values()}.values():
        value = whole_value(tensor, trainer.strategy.root_device)
        if trainer.is_global_zero:
            whole[id(tensor)] = value.to("cpu", dtype if isinstance(tensor, nn.Parameter) else value.dtype)
    return {name: whole[id(tensor)] for name, tensor in tensors.items() if id(tensor) in whole}


def _save_model(network: Network, weights: dict[str, Tensor], folder: Path) -> None:
    # transformers loads generation configs that it refuses to save, and some releases count an export's among them.
    generation, network.base.generation_config = network.base.generation_config, GenerationConfig()
    try:
        network.base.save_pretrained(folder, state_dict=weights)
    finally:
        network.base.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(network.base.config)  # it has the dtype of the master weights
    for part in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
        part.dtype = network.dtype
    config.save_pretrained(folder)
    make_config_portable(folder, config)


def _model_card(network: Network, settings: Settings, steps: int) -> ModelCard:
    spec, model, lora = network.encoder.spec, settings.model, settings.lora
    metadata = ModelCardData(
        base_model=None if Path(spec.name).is_dir() else spec.name,
        library_name="transformers" if model.full else "peft",
        pipeline_tag="image-text-to-text" if spec.reads_images else "text-generation",
        tags=["vlm-finetune"] if model.full else ["lora", "vlm-finetune"],
    )
    loader, here = spec.auto_class.__name__, '"path/to/this/folder"'
    trust = ", trust_remote_code=True" * model.trust_remote_code
    revision = f", revision={spec.commit!r}" if spec.commit else ""
    if model.full:
        title, imports, loading = "Fine-tuned model", "", f"{loader}.from_pretrained({here}{trust})"
        trained = "the language model" if model.freeze_vision else "all weights"
    else:
        title, imports = "LoRA adapter", "from peft import PeftModel\n"
        loading = f"PeftModel.from_pretrained({loader}.from_pretrained({spec.name!r}{revision}{trust}), {here})"
        trained = f"LoRA of rank {lora.rank}, alpha {lora.alpha}"
    if model.train_connector and (model.freeze_vision or not model.full):
        trained += ", and the connector"
    frozen = f", over {model.quant_type} weights" if model.use_4bit else ", over int8 weights" if model.use_8bit else ""
    return ModelCard(f"""---
{metadata.to_yaml()}
---

# {title}

Trained with vlm-finetune. The processor in this folder has the image budget that it was trained with.

```text
base model     {spec.name!r}{revision}
dataset        {settings.data.dataset!r}, split {settings.data.split!r}
prompt         {settings.data.prompt!r}
trained        {trained}
training       {steps} steps of {settings.data.gbs} rows, peak learning rate {settings.learning_rate}
precision      {precision_name(network.dtype)}{frozen}
```

```python
{imports}from transformers import {loader}, AutoProcessor

model = {loading}
processor = AutoProcessor.from_pretrained({here}{trust})
```
""")
