"""Which short, recurring answers a model takes for which."""

from collections import Counter
from dataclasses import dataclass

from vlm_finetune.metrics.answers import SHORT_ANSWER_WORDS
from vlm_finetune.metrics.normalising import normalised, word_count
from vlm_finetune.metrics.references import right_answers
from vlm_finetune.metrics.scoring import Scored
from vlm_finetune.metrics.structures import parse_structure

MOST_CLASSES = 30
LEAST_CLASS_SHARE = 0.01
LEAST_COVERED_SHARE = 1 / 3


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    """The commonest first, each in its commonest spelling."""
    cells: dict[int, tuple[int, int]]
    """By place: the number of its reference, and of its answer. One past the last stands for any other answer."""

    @property
    def counts(self) -> list[list[int]]:
        found, size = Counter(self.cells.values()), len(self.labels)
        return [[found[reference, answer] for answer in range(size + 1)] for reference in range(size)]


def confusion(model: Scored) -> Confusion | None:
    """None where too few rows have such a reference."""
    spellings: dict[str, Counter[str]] = {}
    classes = {}
    for place, row in model.asked.items():
        if word_count(text := right_answers(row)[0]) <= SHORT_ANSWER_WORDS and parse_structure(text) is None:
            classes[place] = normalised(text)
            spellings.setdefault(classes[place], Counter())[text] += 1
    least = max(2, LEAST_CLASS_SHARE * len(model.asked))
    common = [name for name, count in Counter(classes.values()).most_common(MOST_CLASSES) if count >= least]
    numbers, cells = {name: number for number, name in enumerate(common)}, {}
    for place, name in classes.items():
        if name in numbers:  # any accepted answer is on the diagonal
            answer = name if model.is_right(place) else normalised(model.replies[place].shown)
            cells[place] = numbers[name], numbers.get(answer, len(numbers))
    if len(common) < 2 or len(cells) < LEAST_COVERED_SHARE * len(model.asked):
        return None
    return Confusion([spellings[name].most_common(1)[0][0] for name in common], cells)
