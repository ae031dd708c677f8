"""Describes one training job, so that TRL and vlm_finetune can run the same one. Nothing in this file is timed."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from vlm_finetune import FinetuneDataModule, Settings, UserError
from vlm_finetune.commands.check.shapes import Shapes
from vlm_finetune.data.row import Row, Text, Turn
from vlm_finetune.models.devices import device_type
from vlm_finetune.models.loading import outline_base, outline_model
from vlm_finetune.models.precision import compute_dtype
from vlm_finetune.models.quantisation import quantisation_config
from vlm_finetune.models.spec import AUTO_CLASSES

GENERATIONS, ANSWER_TOKENS = 8, 16
RATE = 2e-4
"""The learning rate of both sides when their speed is compared."""
REWARD = f"{Path(__file__).with_name('reward.py')}:likeness"


@dataclass(frozen=True)
class Options:
    """Stores the options of a job. Each field stands for the training flag of the same name."""

    model: str
    dataset: str
    split: str
    prompt: str | None
    max_image_tokens: int
    gbs: int
    epochs: int
    precision: Any
    accelerator: Any
    train_vision: bool = False
    objective: Any = "sft"
    use_4bit: bool = False
    full: bool = False

    @classmethod
    def of(cls, arguments: argparse.Namespace, precision: str) -> "Options":
        """Return the options from the parsed command line, with one of its precisions."""
        given = {name: value for name, value in vars(arguments).items() if name in cls.__annotations__}
        return replace(cls(**given), precision=precision)

    def flags(self) -> list[str]:
        """Return the options as flags of the `train` command."""
        given = {f"--{name.replace('_', '-')}": value for name, value in asdict(self).items() if value}
        if self.objective == "grpo":
            given |= {"--reward": REWARD, "--generations": GENERATIONS, "--max-new-tokens": ANSWER_TOKENS}
        return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that describe a job to the parser."""
    parser.add_argument("--model", default=Settings().model.name)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--split", default="train")
    parser.add_argument("--prompt")
    parser.add_argument("--max-image-tokens", type=int, default=64)
    parser.add_argument("--gbs", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--precision", nargs="+", default=["auto", "fp32"], choices=["auto", "bf16", "fp16", "fp32"])
    parser.add_argument("--accelerator", default="auto", choices=["auto", "gpu", "cpu"])


def jobs(arguments: argparse.Namespace) -> Iterator["Job"]:
    """Yield a job for each precision. If `auto` gives the same dtype as another precision, that job comes only once."""
    done = set()
    for precision in arguments.precision:
        with TemporaryDirectory() as folder:
            job = Job(Options.of(arguments, precision), Path(folder) / "job")
            if job.dtype not in done:
                done.add(job.dtype)
                yield job


class Job:
    """Loads a job's rows and processor, and writes them to `folder` in a form that both sides can read."""

    def __init__(self, options: Options, folder: Path) -> None:
        self.options, self.folder = options, folder
        folder.mkdir(parents=True)
        self.settings = settings = Settings()
        settings.model.name, settings.model.max_image_tokens = options.model, options.max_image_tokens
        settings.data.dataset, settings.data.split, settings.data.prompt = (
            options.dataset,
            options.split,
            options.prompt,
        )
        settings.model.train_vision, settings.fast.cache_dir = options.train_vision, str(folder / "cache")
        settings.objective.name = "dpo" if options.objective == "dpo" else "sft"  # GRPO's rows have answers too
        self.device = device_type(options.accelerator)
        data = FinetuneDataModule(settings)
        self.encoder = data.encoder
        self.dtype = compute_dtype(options.precision, self.device, self.encoder.spec.config)
        self.rows = data.splits[0].rows()
        if self.encoder.spec.kind == "seq2seq" or any(row.answer is None for row in self.rows):
            raise UserError("TRL's side needs a decoder-only model, and rows that each end with an answer.")

    def with_one_row_an_image(self, folder: Path, train_vision: bool) -> "Job":
        """Return a job of one epoch over the first row about each image, in which the fast path can share nothing."""
        firsts: dict[Any, Row] = {}
        for number, row in enumerate(self.rows):
            firsts.setdefault(row.images[0].digest if row.images else number, row)
        rows = self.write_rows(list(firsts.values()), self.folder / "one_row_an_image.jsonl")
        changes: dict[str, Any] = {"dataset": str(rows), "split": "train", "prompt": None, "epochs": 1}
        return Job(replace(self.options, **changes, train_vision=train_vision), folder)

    @cached_property
    def for_trl(self) -> dict[str, Any]:
        """Return the job as the JSON object that `trl_side.py` reads, and write the files that it names."""
        spec, options, settings = self.encoder.spec, self.options, self.settings
        spec.processor.save_pretrained(self.folder / "processor")  # with the image budget
        return {
            "model": options.model,
            "objective": options.objective,
            "reward": REWARD,
            "generations": GENERATIONS,
            "answer_tokens": ANSWER_TOKENS,
            "auto_class": AUTO_CLASSES[spec.kind],
            "processor": str(self.folder / "processor"),
            "rows": str(self.write_rows(self.rows, self.folder / "rows.jsonl")),
            "device": self.device,
            "dtype": str(self.dtype).removeprefix("torch."),
            "epochs": options.epochs,
            "batch": options.gbs,
            "defaults": False,
            "full": options.full,
            "quantisation": self._quantisation(),
            "steps": -1,
            "lr": RATE,
            "warmup": 0,
            "dropout": settings.lora.dropout,
            "rank": settings.lora.rank,
            "alpha": settings.lora.alpha,
            "targets": self._outline.targeted_module_names,
        }

    def _quantisation(self) -> dict[str, Any] | None:
        """Return the values of the `BitsAndBytesConfig` that our side uses, if it uses one."""
        if not self.options.use_4bit:
            return None
        settings = replace(self.settings.model, use_4bit=True)
        return dict(quantisation_config(outline_base(self.encoder.spec, settings), settings, self.dtype).to_dict())

    def operations(self, metrics: list[dict[str, float]]) -> float:
        """Return the floating-point operations that one of our runs spent on matrix products with frozen weights.

        `metrics` are the lines of the run's `metrics.jsonl`. Attention and LoRA are not counted.
        """
        shapes = Shapes(self._outline, self.encoder, self.settings)
        tokens, labels, images = (
            sum(line[name] for line in metrics) for name in ("computed_tokens", "supervised_tokens", "images_encoded")
        )
        patches = mean([shapes.patches(image) for row in self.rows for image in row.images] or [0])
        language = tokens * shapes.language.weights + labels * shapes.width * shapes.vocabulary
        return 4 * language + (4 if shapes.trains_vision else 2) * images * patches * shapes.vision.weights

    @cached_property
    def _outline(self) -> Any:
        return outline_model(self.encoder.spec, self.settings)

    def write_rows(self, rows: list[Row], path: Path) -> Path:
        """Write the rows in TRL's conversational format, which both sides read. Only the last answer carries loss."""
        has_images = any(row.images for row in rows)
        with path.open("w", encoding="utf-8") as file:
            for row in rows:
                *prompt, completion = map(self._message, row.turns)
                fields: dict[str, Any] = {"prompt": prompt}
                if row.rejected:
                    fields |= {"chosen": [completion], "rejected": [self._message(row.rejected.turns[-1])]}
                elif self.options.objective == "grpo":
                    fields["reference"] = row.answer
                else:
                    fields |= {"completion": [completion], "length": len(self.encoder.encode(row))}
                images = {"images": [image.path for image in row.images]} if has_images else {}
                file.write(json.dumps(fields | images) + "\n")
        return path

    def _message(self, turn: Turn) -> dict[str, Any]:
        parts = [{"type": "text", "text": p.text} if isinstance(p, Text) else {"type": "image"} for p in turn.parts]
        return {"role": turn.role, "content": parts if self.encoder.spec.kind == "vision" else turn.text}
