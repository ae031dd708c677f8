"""Answers rows with a base and a tuned model, in batches, with stock `generate`. It does not import vlm_finetune."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel

PADDED = {"return_tensors": "pt", "processor_kwargs": {"padding": True, "padding_side": "left"}}


def chat_of(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the row's prompt as a chat, with a file's path in each image part."""
    paths = iter(row["images"])
    return [
        turn | {"content": [part if "text" in part else part | {"path": next(paths)} for part in turn["content"]]}
        for turn in row["prompt"]
    ]


def answers(model: Any, processor: Any, rows: list[dict[str, Any]], job: dict[str, Any]) -> list[str]:
    """Return the model's answer to each row, without end tokens and padding."""
    texts, special_ids = [], {*job["options"]["eos_token_id"], job["options"]["pad_token_id"]}
    for batch in (rows[start : start + job["batch"]] for start in range(0, len(rows), job["batch"])):
        inputs = processor.apply_chat_template(
            list(map(chat_of, batch)), add_generation_prompt=True, tokenize=True, return_dict=True, **PADDED
        )
        tokens = model.generate(**inputs.to(model.device, model.dtype), **job["options"])
        for written in tokens[:, inputs["input_ids"].shape[1] :].tolist():
            texts.append(processor.decode([token for token in written if token not in special_ids]).strip())
    return texts


def answer(job: dict[str, Any], output: Path) -> None:
    """Answer the job's rows with both models, and write the answers, the time and the peak memory to `summary.json`."""
    if job["device"] == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # as on our side: cuDNN builds a plan for each new shape
    rows = [json.loads(line) for line in Path(job["rows"]).read_text(encoding="utf-8").splitlines()]
    processor = transformers.AutoProcessor.from_pretrained(job["processor"])
    model = getattr(transformers, job["auto_class"]).from_pretrained(job["model"], dtype=job["dtype"]).to(job["device"])
    summary: dict[str, Any] = {"seconds": 0.0}
    for name in job.get("models", ("base", "tuned")):
        if name == "tuned":  # merged, which is the fastest way to run it
            model = PeftModel.from_pretrained(model, job["adapter"]).merge_and_unload()
        started = time.perf_counter()
        summary[name] = answers(model, processor, rows, job)
        summary["seconds"] += time.perf_counter() - started
    summary["peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9 if job["device"] == "cuda" else None
    output.mkdir()
    (output / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    answer(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
