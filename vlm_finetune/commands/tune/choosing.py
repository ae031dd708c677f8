"""Chooses the settings of the next trial, among those that are expected to fit in the time that is left."""

from collections.abc import Iterator
from functools import partial

from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import TPESampler
from optuna.trial import TrialState, create_trial

from vlm_finetune.commands.tune.record import Point, Record, Trial
from vlm_finetune.commands.tune.space import FALLBACKS, IMAGE_TOKENS, NEIGHBOURS, VISION
from vlm_finetune.commands.tune.studies import study_of
from vlm_finetune.commands.tune.task import Task
from vlm_finetune.utils.files import seed_of

_DRAWS = 100
"""The draws of the sampler for one trial. If none of them is new and fits, the search ends."""


def next_trial(task: Task, record: Record, seconds: float) -> tuple[str, Point] | None:
    """Return the origin and the settings of the next trial, or None if no new one is expected to fit in `seconds`.

    Until a trial has finished, the time does not count, because the search must leave a run.
    """
    tried = [trial.settings for trial in record.trials]
    for origin, point in _candidates(task, record):
        fits = record.best is None or expected_seconds(task, record, point) <= seconds
        if point not in tried and fits and task.has_same_rows(point):
            return origin, point
    return None


def expected_seconds(task: Task, record: Record, point: Point) -> float:
    """Estimate the time of a trial, from the latest trial with the same features or else the latest finished one."""
    space, measured = task.space, [trial for trial in record.trials if trial.step_seconds]
    alike = [trial for trial in measured if _same_features(trial.settings, point)]
    finished = [trial for trial in (*measured, *alike) if trial.state == "finished"][-1]
    paced = alike[-1] if alike else finished

    def scaled(seconds: float, trial: Trial) -> float:
        return seconds * space.step_cost(point) / space.step_cost(trial.settings)

    # The rest is the start, the validations and the saving.
    rest = max(finished.seconds - finished.encoding_seconds - finished.steps * finished.step_seconds, 0.0)
    encoding = max(trial.encoding_seconds / space.image_cost(trial.settings) for trial in measured)
    return (
        scaled(task.steps(point) * paced.step_seconds, paced)
        + max(scaled(rest, finished), rest)
        + (0.0 if alike else encoding * space.image_cost(point))
    )


def _same_features(point: Point, other: Point) -> bool:
    """Return whether two trials use the same stored features, and so take the same time for a step."""
    return all(point[path] == other[path] for path in (VISION, IMAGE_TOKENS))


def _candidates(task: Task, record: Record) -> Iterator[tuple[str, Point]]:
    """Yield settings in the order in which they are worth trying, each with its origin. Some may have been tried."""
    yield "the defaults", task.space.start
    moves, start = (NEIGHBOURS, record.best) if record.best else (FALLBACKS, record.trials[-1])
    used = {trial.origin for trial in record.trials}
    for origin, move in moves.items():
        if origin not in used:
            yield origin, task.space.moved(start.settings, move)
    if record.best and task.space.searched:
        # After only a few trials, the sampler's draws scatter widely. Those near the best trial are tried first.
        distance = partial(task.space.distance, record.best.settings)
        yield from (("the sampler", point) for point in sorted(_sampled(task, record), key=distance))


def _sampled(task: Task, record: Record) -> Iterator[Point]:
    """Yield the draws of Optuna's TPE sampler, which prefers values that the better trials had."""
    space, ranking = task.space, record.ranking
    places: dict[str, BaseDistribution] = {
        path: IntDistribution(0, len(space.values[path]) - 1) for path in space.searched
    }
    # The sampler uses only the order of the trials. Their ranks give it ours, with the poor ones at the end.
    ranks = [*enumerate(ranking), *((len(ranking), t) for t in record.trials if t.state in ("pruned", "failed"))]
    known = (create_trial(params=space.places(t.settings), distributions=places, value=rank) for rank, t in ranks)
    sampler = TPESampler(n_startup_trials=1, seed=seed_of(task.settings.seed, len(record.trials)) % 2**32)
    study = study_of(known, direction="minimize", sampler=sampler)
    for _ in range(_DRAWS):
        draw = study.ask(places)
        yield space.at(draw.params)
        # The draw may have been tried, or be too slow. Counting it as poor makes the next draw another one.
        study.tell(draw, len(ranking), TrialState.COMPLETE)
