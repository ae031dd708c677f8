"""Writes the closing sentences of an evaluation: what is wrong with the tuned model, and what to try next."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.metrics.outputs import CONSTANT, SWAPPED, Score, Scored
from vlm_finetune.metrics.references import Reply, references_of
from vlm_finetune.metrics.score import same_reply
from vlm_finetune.metrics.tallies import formatted, label
from vlm_finetune.metrics.text import normalised

BASE = "base"
LEAST_ROWS = 10
ONE_ANSWER_SHARE = 0.9
"""An answer is given "nearly always" if this share of a question's rows get it."""
_QUOTED_CHARACTERS = 60

_STEPS = {
    "epochs": "more --epochs",
    "tune": "`tune`, which searches for better settings",
    "vision": "--train-vision-layers 2, for images of a kind that the base model does not know",
    "tokens": "a higher --max-image-tokens, for small details",
    "rows": "more training rows",
    "rare": "more training rows with the other answers",
}
_IMAGE_STEPS = ("vision", "tokens")
_STEPS_FOR = {
    "no_better_than_constant": ("tune", "vision", "rows"),
    "no_better_than_base": ("tune", "rows"),
    "ignores_images": ("tune", "vision", "tokens"),
    "one_answer": ("tune", "rare"),
    "still_improving": ("epochs", "tune"),
}
_CLAIMS = {
    BASE: ("no_better_than_base", "is no better than the base model", "the base model has"),
    CONSTANT: ("no_better_than_constant", "is no better than a constant answer", "the best constant has"),
    SWAPPED: ("ignores_images", "does not use its images", "with the images swapped it is"),
}
_PRAISE = {BASE: "beats the base model", CONSTANT: "beats the best constant answer", SWAPPED: "uses its images"}


@dataclass(frozen=True)
class Finding:
    """Represents one thing that is wrong with the tuned model. `name` is for programs, and `text` for people."""

    name: str
    text: str


@dataclass(frozen=True)
class Conclusion:
    """Contains the findings, and the closing text, which also says what to try next."""

    findings: list[Finding]
    text: str


def steps_taken(model: ModelSettings, is_from_tune: bool = False) -> list[str]:
    """Return the names of the steps that a run has taken already, which its conclusion must not advise."""
    trains_tower = model.train_vision or model.train_vision_layers or (model.full and not model.freeze_vision)
    return [step for step, is_taken in (("vision", trains_tower), ("tune", is_from_tune)) if is_taken]


def conclude(
    tuned: Scored, rivals: Mapping[str, Mapping[str, Score]], falling_loss: str | None, taken: Collection[str]
) -> Conclusion:
    """Judge the tuned model.

    Args:
        tuned: The tuned model's scored answers.
        rivals: For the base model and for each control, the paired scores against it, by name.
        falling_loss: Words that say how the loss was still falling when training stopped, if it was.
        taken: The run's `steps_taken`.
    """
    decisive = {rival: score for rival in _CLAIMS if (score := _leading(tuned, rivals.get(rival, {})))}
    if SWAPPED in decisive and decisive[SWAPPED].tuned == decisive[SWAPPED].base == 0:
        del decisive[SWAPPED]  # a score that cannot fall further says nothing about the images
    findings = [_lost_to(rival, score) for rival, score in decisive.items() if not score.is_ahead]
    findings += _one_answer(tuned)
    is_flawless = bool(tuned.asked) and all(map(tuned.is_right, tuned.asked))
    if falling_loss and not is_flawless:
        findings.append(
            Finding("still_improving", f"The tuned model was still improving when training stopped: {falling_loss}.")
        )
    sentences = [finding.text for finding in findings]
    if all(finding.name == "still_improving" for finding in findings) and decisive:
        sentences.insert(0, _praise(decisive))
    if findings and is_flawless:
        sentences.append("It answers every row rightly, so these rows are too easy to show more. Score other rows.")
    elif findings:
        has_images = any(row.images for row in tuned.rows)
        sentences.append(_advice(findings, useless={*taken, *(() if has_images else _IMAGE_STEPS)}))
    shortened = (sentence.replace("The tuned model", "It", 1) for sentence in sentences[1:])
    return Conclusion(findings, " ".join([*sentences[:1], *shortened]))


def _leading(tuned: Scored, scores: Mapping[str, Score]) -> Score | None:
    """Return the first of the leading scores that a rival has. A control has no loss, and prefers no answer."""
    return next((scores[name] for name in tuned.leading if name in scores), None)


def _lost_to(rival: str, score: Score) -> Finding:
    """Describe a leading score by which the tuned model is not ahead of a rival."""
    name, claim, other = _CLAIMS[rival]
    values = (
        f"{label(score.name)} is {formatted(score.name, score.tuned)}, and {other} {formatted(score.name, score.base)}"
    )
    if score.gain > 0:
        return Finding(name, f"The tuned model {claim}, as far as these rows show: {values}, which is within noise.")
    return Finding(name, f"The tuned model {claim}: {values}.")


def _praise(decisive: Mapping[str, Score]) -> str:
    """Say which rivals the tuned model is ahead of, and claim no more than the intervals show."""
    *others, last = (_PRAISE[rival] for rival in decisive)
    claims = f"{', '.join(others)} and {last}" if others else last
    if any(score.interval is None for score in decisive.values()):
        claims = f"On these rows the tuned model {claims}, but they are too few to rule out chance."
    else:
        claims = f"The tuned model {claims}."
    return claims if CONSTANT in decisive else f"{claims} It was not compared with a constant answer."


def _one_answer(tuned: Scored) -> Iterator[Finding]:
    """Yield a finding if the model gives nearly always one answer, to all rows or else to some of the questions."""
    if overall := _usual_answer(tuned, list(tuned.asked)):
        yield Finding("one_answer", f"The tuned model gives nearly always one answer: {overall}.")
        return
    by_question = defaultdict[str, list[int]](list)
    for position, row in tuned.asked.items():
        by_question[row.question].append(position)
    usual = {question: text for question, rows in by_question.items() if (text := _usual_answer(tuned, rows))}
    if usual:
        question, text = next(iter(usual.items()))
        more = f" That holds for {len(usual)} questions." if len(usual) > 1 else ""
        yield Finding(
            "one_answer", f"The tuned model gives nearly always one answer to {_quoted(question)}: {text}.{more}"
        )


def _usual_answer(tuned: Scored, positions: Sequence[int]) -> str | None:
    """Describe the answer that nearly all these rows get, or return None if there is none or the references agree."""
    if len(positions) < LEAST_ROWS:
        return None
    replies: dict[str, Reply] = {}
    counts = Counter[str]()
    for reply in (tuned.replies[position] for position in positions):
        replies.setdefault(key := normalised(reply.shown), reply)
        counts[key] += 1
    key, given = counts.most_common(1)[0]
    if given < ONE_ANSWER_SHARE * len(positions):
        return None
    references = (references_of(tuned.asked[position]) for position in positions)
    right = sum(any(same_reply(replies[key], reference) for reference in accepted) for accepted in references)
    # Other answers must be needed three times as often as they are given.
    if len(positions) - right < 3 * max(len(positions) - given, 1):
        return None
    return f"{_quoted(replies[key].shown)} in {given:,} of {len(positions):,} rows, though it is right in {right:,}"


def _quoted(text: str) -> str:
    """Return the start of a text in quotes, with its control characters escaped."""
    return repr(text[:_QUOTED_CHARACTERS] + "…" if len(text) > _QUOTED_CHARACTERS else text)


def _advice(findings: Sequence[Finding], useless: set[str]) -> str:
    """Return the sentence that says what to try next, without the `useless` steps."""
    wanted = {step for finding in findings for step in _STEPS_FOR[finding.name]}
    wanted -= useless | ({"rows"} if "rare" in wanted else set())
    return "Try next: " + "; ".join(text for step, text in _STEPS.items() if step in wanted) + "."
