"""Does the work of `check` and `export` with the stock libraries alone. It does not import vlm_finetune."""

import json
import sys
from pathlib import Path
from typing import Any

import transformers


def count_tokens(job: dict[str, Any], output: Path) -> None:
    """Run the processor on every row. That finds damaged images and long rows, as `check` does."""
    processor, lengths = transformers.AutoProcessor.from_pretrained(job["processor"]), []
    for line in Path(job["rows"]).read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        text = processor.apply_chat_template(row["prompt"] + row["completion"])
        lengths.append(len(processor(text=text, images=row["images"])["input_ids"][0]))
    output.write_text(json.dumps(lengths))


def merge(job: dict[str, Any], output: Path) -> None:
    """Merge the adapter with PEFT, and save the model. Nothing is checked."""
    from peft import PeftModel

    model = getattr(transformers, job["auto_class"]).from_pretrained(job["model"], dtype="float32")
    PeftModel.from_pretrained(model, job["adapter"]).merge_and_unload().save_pretrained(output)
    transformers.AutoProcessor.from_pretrained(job["processor"]).save_pretrained(output)


if __name__ == "__main__":
    asked = json.loads(Path(sys.argv[1]).read_text())
    {"count_tokens": count_tokens, "merge": merge}[asked["task"]](asked, Path(sys.argv[2]))
