"""Trains one job with one of TRL's trainers, in a process of its own. It does not import vlm_finetune."""

import gc
import json
import runpy
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset, Image, List
from peft import LoraConfig

WARM_UP_STEPS = 2


class EpochClock(transformers.TrainerCallback):
    """Records the time at which each epoch ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def _of_objective(job: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Return TRL's config class and trainer class for the job's objective, and the config's arguments for it."""
    whole = {"per_device_train_batch_size": job["batch"], "max_length": None}
    if job["objective"] == "sft":
        by_length = {} if job["defaults"] else {"train_sampling_strategy": "group_by_length"}  # it never adds padding
        return trl.SFTConfig, trl.SFTTrainer, whole | by_length | {"completion_only_loss": True}
    if job["objective"] == "dpo":
        return trl.DPOConfig, trl.DPOTrainer, whole | {"pad_to_multiple_of": None}
    file, _, name = job["reward"].rpartition(":")
    drawing = {"num_generations": job["generations"], "max_completion_length": job["answer_tokens"]}
    batches = {"per_device_train_batch_size": job["batch"] * job["generations"], "pad_to_multiple_of": None}
    return trl.GRPOConfig, partial(trl.GRPOTrainer, reward_funcs=runpy.run_path(file)[name]), drawing | batches


def make_trainer(job: dict[str, Any], output: Path) -> transformers.Trainer:
    """Load the job's model and rows, and return TRL's trainer for them."""
    rows = [json.loads(line) for line in Path(job["rows"]).read_text(encoding="utf-8").splitlines()]
    dataset = Dataset.from_list(rows)
    if "images" in dataset.column_names:
        dataset = dataset.cast_column("images", List(Image()))
    loading = {"dtype": "float32" if job["full"] else job["dtype"]}  # 16-bit weights would round updates away
    if job["quantisation"]:
        loading["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(job["quantisation"])
    model = getattr(transformers, job["auto_class"]).from_pretrained(job["model"], **loading)
    lora = {"r": job["rank"], "lora_alpha": job["alpha"], "lora_dropout": job["dropout"]}
    config_class, trainer_class, objective_arguments = _of_objective(job)
    config = config_class(
        output_dir=str(output),
        num_train_epochs=job["epochs"],
        max_steps=job["steps"],
        warmup_steps=job["warmup"],  # a value below 1 is a share of all steps
        learning_rate=job["lr"],
        gradient_checkpointing=job["defaults"],
        use_cpu=job["device"] == "cpu",
        bf16=job["dtype"] == "bfloat16",
        fp16=job["dtype"] == "float16",
        remove_unused_columns=False,
        dataloader_num_workers=job["workers"],
        dataloader_persistent_workers=job["workers"] > 0,
        use_liger_kernel=job["liger"],
        logging_strategy="epoch",
        save_strategy="no",
        report_to="none",
        **objective_arguments,
    )
    return trainer_class(
        model,
        args=config,
        train_dataset=dataset,
        processing_class=transformers.AutoProcessor.from_pretrained(job["processor"]),
        peft_config=None if job["full"] else LoraConfig(target_modules=job["targets"], **lora),
    )


def warm_up(job: dict[str, Any], output: Path) -> None:
    """Train a few steps without timing them, so that Triton's one-time compilation does not count against TRL."""
    trainer = make_trainer(job | {"workers": 0, "steps": WARM_UP_STEPS}, output)
    trainer.train()
    trainer.model.to("meta")  # or a reference that a library keeps would count in the timed run's memory


def train(job: dict[str, Any], output: Path) -> None:
    """Train the job, and write its times, its last loss and its peak memory to `summary.json`."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # as on our side: cuDNN builds a plan for each new shape
    begun = time.perf_counter()
    if job["device"] == "cuda":
        warm_up(job, output)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    warm_up_seconds = time.perf_counter() - begun
    trainer, clock = make_trainer(job, output), EpochClock()
    trainer.add_callback(clock)
    started = time.perf_counter()
    trainer.train()
    trainer.save_model()
    summary = {
        "train_seconds": clock.ends[-1] - started,
        "first_epoch_seconds": clock.ends[0] - started,
        "warm_up_seconds": warm_up_seconds,
        "loss": [line["loss"] for line in trainer.state.log_history if "loss" in line][-1],
        "trainable_parameters": sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad),
        "peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9 if job["device"] == "cuda" else None,
    }
    (output / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    train(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
