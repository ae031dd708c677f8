"""The scores. Each is a ratio of two sums over rows, so it can be summed over ranks and resampled by image."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein
from sacrebleu.metrics import CHRF

from vlm_finetune.scores.texts import canonical, fields_of, normalised, parse_structure, structure_in

Tally = NDArray[np.float64]
"""For each row, what it adds to a score's numerator and to its denominator."""

FIELD = "field:"
MOST_FIELDS = 50
SHORT_ANSWER_WORDS = 4
ANLS_THRESHOLD = 0.5
_LABELS = {
    "loss": "Loss",
    "exact_match": "Exact match",
    "anls": "ANLS",
    "cer": "Character error rate",
    "chrf": "chrF",
    "json_valid": "Parses as JSON",
    "json_fields": "Fields correct",
}
_CHRF = CHRF()


def is_built_in(name: str) -> bool:
    return name in _LABELS or name.startswith(FIELD)


def label(name: str) -> str:
    return f"Field {name.removeprefix(FIELD)}" if name.startswith(FIELD) else _LABELS.get(name, name)


def formatted(name: str, value: float | None, signed: bool = False) -> str:
    is_share = is_built_in(name) and name != "loss"
    return "n/a" if value is None else format(value, ("+" if signed else "") + (".1%" if is_share else ".3f"))


def ratio(tally: Tally) -> float:
    numerator, denominator = tally.sum(axis=0)
    return float(numerator / denominator)


def exact_match(answer: str, reference: str) -> bool:
    if (expected := parse_structure(reference)) is not None:
        return bool(canonical(structure_in(answer)) == canonical(expected))
    return normalised(answer) == normalised(reference)


def similarity(answer: str, reference: str) -> float:
    """One minus the edit distance as a share of the longer text, without case."""
    return Levenshtein.normalized_similarity(*(" ".join(text.lower().split()) for text in (answer, reference)))


def anls(answer: str, reference: str) -> float:
    found = similarity(answer, reference)
    return found if found > ANLS_THRESHOLD else 0.0


def leading_scores(references: Sequence[str]) -> list[str]:
    """The scores that suit these answers, the most telling first."""
    structures = [found for reference in references if (found := parse_structure(reference)) is not None]
    if 2 * len(structures) > len(references):
        return ["json_fields", "json_valid"] if any(map(fields_of, structures)) else ["exact_match", "json_valid"]
    if median(len(reference.split()) for reference in references) <= SHORT_ANSWER_WORDS:
        return ["exact_match", "anls"]
    return ["chrf", "cer"]


def tally_scores(answers: Sequence[str], references: Sequence[str]) -> dict[str, Tally]:
    """Every score that applies to these references, by name. Which apply does not depend on the answers."""
    pairs = [(answer.strip(), reference.strip()) for answer, reference in zip(answers, references, strict=True)]
    tallies: dict[str, Sequence[tuple[float, float]]] = {
        "exact_match": [(exact_match(*pair), 1) for pair in pairs],
        "anls": [(anls(*pair), 1) for pair in pairs],
        "cer": [(Levenshtein.distance(answer, reference), len(reference)) for answer, reference in pairs],
        "chrf": [(_CHRF.sentence_score(answer, [reference]).score / 100, 1) for answer, reference in pairs],
        **_json_tallies(pairs),
    }
    arrays = {name: np.array(tally, dtype=np.float64).reshape(-1, 2) for name, tally in tallies.items()}
    return {name: tally for name, tally in arrays.items() if tally[:, 1].any()}


def _json_tallies(pairs: list[tuple[str, str]]) -> dict[str, Sequence[tuple[float, float]]]:
    """A row counts only where its reference is JSON, and for a field only where its reference has that field."""
    valid: list[tuple[float, float]] = []
    verdicts: list[dict[str, bool]] = []
    for answer, reference in pairs:
        expected = parse_structure(reference)
        valid.append((expected is not None and parse_structure(answer) is not None, expected is not None))
        found = fields_of(structure_in(answer))
        verdicts.append({name: name in found and found[name] == value for name, value in fields_of(expected).items()})
    names = Counter(name for verdict in verdicts for name in verdict).most_common(MOST_FIELDS)
    return {
        "json_valid": valid,
        "json_fields": [(sum(verdict.values()), len(verdict)) for verdict in verdicts],
        **{FIELD + name: [(verdict.get(name, False), name in verdict) for verdict in verdicts] for name, _ in names},
    }
