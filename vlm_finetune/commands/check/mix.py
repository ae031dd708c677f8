"""Each dataset's part in a mixed run."""

from typing import Any

import numpy as np

from vlm_finetune.config.mix import mix_components
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.utils.terminal import counted


def mix_statistics(data: FinetuneDataModule) -> dict[str, dict[str, Any]]:
    """By name. Empty without --mix."""
    (train, validation), sampler = data.splits, data.sampler
    if not train.parts:
        return {}
    parts = list(train.parts.values())
    shares = sampler.shares(list(map(len, parts)))
    labels = shares * [part.index.facts["labels"][part.numbers].mean() for part in parts]
    epochs, rest = divmod(data.total_steps, sampler.steps_per_epoch)
    drawn = shares * (epochs * len(train) + rest * sampler.batch_size)
    return {
        each.name: {
            "dataset": each.data.dataset,
            "rows": len(part),
            "validation_rows": len(validation.parts.get(each.name, ())) if validation else 0,
            "share": float(shares[place]),
            "supervised_share": float(labels[place] / labels.sum()) if np.any(labels) else None,
            "repeats": float(drawn[place] / len(part)),
            "prompt": each.data.prompt,
        }
        for place, (each, part) in enumerate(zip(mix_components(data.settings.data), parts, strict=True))
    }


def share_in_words(name: str, figures: dict[str, Any]) -> str:
    tokens = f" and {_percent(share)} of the supervised tokens" if (share := figures["supervised_share"]) else ""
    times = figures["repeats"]
    seen = f"each row is seen about {counted(round(times), 'time')}" if times >= 10 else ""
    seen = seen or (f"each row is seen about {times:.2g} time(s)" if times >= 1 else f"{_percent(times)} of it is seen")
    return f"{name}: {_percent(figures['share'])} of the rows{tokens}; {seen}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
