"""The scores' names and formats, and the scores of one answer. A score is a ratio of two sums over rows."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.metrics.normalising import composed, lower_case, normalised
from vlm_finetune.metrics.replies import Reply
from vlm_finetune.metrics.structures import canonical, fields_of, leaf_f1, parse_structure, structure_in
from vlm_finetune.metrics.tool_calls import CALL_LABELS, call_shares, same_calls

Tally = NDArray[np.float64]
"""For each row, what it adds to a score's numerator and to its denominator."""
Share = tuple[float, float]
"""One row of a tally."""

FIELD = "field:"
ANLS_THRESHOLD = 0.5
_USUAL_LABELS = {
    "loss": "Loss",
    "exact_match": "Exact match",
    "anls": "ANLS",
    "cer": "Character error rate",
    "chrf": "chrF",
    "json_valid": "Parses as JSON",
    "json_fields": "Field F1",
}
LABELS = {
    **_USUAL_LABELS,
    "vqa_accuracy": "VQA accuracy",
    "prefers_chosen": "Prefers chosen",
    "map50": "mAP@0.5",
    "map50_95": "mAP@0.5:0.95",
    "box_precision": "Box precision",
    "box_recall": "Box recall",
    "box_f1": "Box F1 of an image",
    **CALL_LABELS,
}


def is_built_in(name: str) -> bool:
    return name in LABELS or name.startswith(FIELD)


def is_reserved(name: str) -> bool:
    """The scores of boxes, calls, pairs and annotators leave their names to a user's metric on other rows."""
    return name in _USUAL_LABELS or name.startswith(FIELD)


def label(name: str) -> str:
    return f"Field {name.removeprefix(FIELD)}" if name.startswith(FIELD) else LABELS.get(name, name)


def is_share(name: str) -> bool:
    return is_built_in(name) and name != "loss"


def formatted(name: str, value: float) -> str:
    return format(value, ".1%" if is_share(name) else ".3f")


def formatted_difference(name: str, value: float) -> str:
    """Between shares, in percentage points."""
    return f"{100 * value:+.1f}" if is_share(name) else f"{value:+.3f}"


def ratio(tally: Tally) -> float:
    numerator, denominator = tally.sum(axis=0)
    return float(numerator / denominator)


def values_by_row(tally: Tally) -> list[float | None]:
    """Return each row's own value of a score, or None where the score does not apply to it."""
    return [numerator / denominator if denominator else None for numerator, denominator in tally.tolist()]


def same_reply(first: Reply, second: Reply) -> bool:
    """Return whether two replies are an exact match. Text never matches a call, even if it spells one."""
    if first.calls or second.calls:
        return same_calls(first.calls, second.calls)
    return exact_match(first.text, second.text)


def exact_match(answer: str, reference: str) -> bool:
    if (expected := parse_structure(reference)) is not None:
        return bool(canonical(structure_in(answer)) == canonical(expected))
    return normalised(answer) == normalised(reference)


def similarity(answer: str, reference: str) -> float:
    """One minus the edit distance as a share of the longer text, without case."""
    return Levenshtein.normalized_similarity(*(" ".join(lower_case(text).split()) for text in (answer, reference)))


def anls(answer: str, reference: str) -> float:
    found = similarity(answer, reference)
    return found if found > ANLS_THRESHOLD else 0.0


def is_json(text: str) -> bool:
    return parse_structure(text) is not None


def best_shares(answer: Reply, references: Sequence[Reply]) -> dict[str, Share]:
    """Return the scores of one answer, each against the reference that gives it the best value.

    Which scores there are depends on the references alone. A score's denominator is the mean over the references, so
    that a row weighs the same whichever of them the answer comes near.
    """
    by_reference = [
        call_shares(answer.calls, reference.calls) if reference.calls else _text_shares(answer.text, reference.text)
        for reference in references
    ]
    best = {}
    for name in dict.fromkeys(name for shares in by_reference for name in shares):
        candidates = [shares[name] for shares in by_reference if name in shares]
        weight = fmean(denominator for _, denominator in candidates)
        numerators = [numerator * weight / denominator for numerator, denominator in candidates]
        best[name] = min(numerators) if name in LOWER_IS_BETTER else max(numerators), weight
    return best


def _text_shares(answer: str, reference: str) -> dict[str, Share]:
    """JSON scores count only where the reference is JSON, and a field only where the reference has it."""
    from sacrebleu.metrics import CHRF  # here, since it is slow to import and most runs score nothing

    answer, reference = composed(answer.strip()), composed(reference.strip())
    shares: dict[str, Share] = {
        "exact_match": (exact_match(answer, reference), 1),
        "anls": (anls(answer, reference), 1),
        "chrf": (CHRF().sentence_score(answer, [reference]).score / 100, 1),
    }
    if reference:
        shares["cer"] = Levenshtein.distance(answer, reference), len(reference)
    if (expected := parse_structure(reference)) is not None:
        found = structure_in(answer)
        shares |= {"json_valid": (is_json(answer), 1), "json_fields": leaf_f1(found, expected)}
        found_fields = fields_of(found)
        for name, value in fields_of(expected).items():
            shares[FIELD + name] = name in found_fields and found_fields[name] == value, 1
    return shares
