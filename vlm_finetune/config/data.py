"""Which rows are trained on, and how they are batched."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from vlm_finetune.config.section import Section, setting


@dataclass(kw_only=True, slots=True)
class DataSettings(Section):
    dataset: str | None = setting(None, "Hub id, file or folder", flag="--dataset", metavar="DATASET")
    config: str | None = setting(None, "The subset of a Hub dataset", flag="--dataset-config", metavar="NAME")
    revision: str | None = setting(None, "Branch, tag or commit of a Hub dataset")
    split: str = setting("train", "The split, or a slice such as train[:10]", flag="--split", metavar="SPLIT")
    eval_dataset: str | None = setting(None, "Validation rows", flag="--eval-dataset", metavar="DATASET")
    eval_split: str | None = setting(None, "The split with the validation rows", flag="--eval-split", metavar="SPLIT")
    val_fraction: float = setting(
        0.0, "Share of the images held out for validation", flag="--val-fraction", minimum=0, below=1
    )
    prompt: str | None = setting(None, "The instruction for rows that have none", flag="--prompt", metavar="TEXT")
    prompt_first: bool = setting(False, "With plain columns, put the question before the image")
    max_length: int | None = setting(
        None, "Token limit for one row; by default the model's context length", flag="--max-length", minimum=2
    )
    train_on: Literal["answers", "all"] = setting("answers", "Which text carries loss", flag="--train-on")
    gbs: int = setting(16, "Rows in one optimizer step, over all devices", flag="--gbs", minimum=1)
    mbs: int | None = setting(None, "Most rows in one forward pass on one device", flag="--mbs", minimum=1)
    micro_batch_tokens: int | None = setting(
        None, "Most tokens in one forward pass; without --mbs, 1,024 on a CPU and 8,192 on a GPU", minimum=1
    )
    group_size: int = setting(8, "Most rows about one image that the sampler keeps together", minimum=1)
    workers: int | None = setting(None, "Loader processes a device; by default 4 on a GPU, none on a CPU", minimum=0)

    def conflicts(self) -> Iterator[str]:
        if not self.dataset:
            yield "There is no dataset to train on. Pass --dataset."
        if self.val_fraction and (self.eval_dataset or self.eval_split):
            yield "--val-fraction and --eval-dataset or --eval-split both give validation rows. Keep one."
