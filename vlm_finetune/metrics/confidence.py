"""How right the answers are, where only the most confident are kept."""

from dataclasses import dataclass

import numpy as np

from vlm_finetune.metrics.scoring import Scored
from vlm_finetune.metrics.tallies import formatted, label, ratio

STEPS = 10


@dataclass(frozen=True)
class Kept:
    threshold: float
    """The least confidence that is kept."""
    rows: int
    share: float
    accuracy: float
    """The share that is wholly right."""
    scores: dict[str, float | None]
    """The leading score, where that is another. None where it applies to none of these rows."""

    def cells(self) -> dict[str, str]:
        others = {
            label(name): "n/a" if value is None else formatted(name, value) for name, value in self.scores.items()
        }
        shown = {"Kept": f"{self.share:.0%}", "Answers": f"{self.rows:,}", "Confidence from": f"{self.threshold:.3g}"}
        return shown | {"Accuracy": f"{self.accuracy:.1%}"} | others


def kept_by_confidence(model: Scored) -> list[Kept]:
    """From about a tenth of the answers to all. Equal confidences stay together, as a threshold cannot part them."""
    if not model.asked:
        return []
    places = np.array(list(model.asked))
    confidences = np.array([model.outputs.answers[place].confidence for place in model.asked])
    ends = -(-np.arange(1, STEPS + 1) * len(places) // STEPS)
    others = {name: model.tallies[name] for name in model.leading[:1] if name in model.tallies.keys() - {"exact_match"}}
    found = []
    for threshold in dict.fromkeys(np.sort(confidences)[::-1][ends - 1].tolist()):
        kept = places[confidences >= threshold]
        scores = {name: ratio(tally[kept]) if tally[kept, 1].any() else None for name, tally in others.items()}
        accuracy = sum(map(model.is_right, kept.tolist())) / len(kept)
        found.append(Kept(threshold, len(kept), len(kept) / len(places), accuracy, scores))
    return found
