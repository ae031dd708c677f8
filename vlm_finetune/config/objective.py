"""Defines the settings of the training objective, and what each objective needs from the rest of the program.

An objective has two halves. Its loss is in `training/objectives/`, which imports torch. What it needs and which
settings it takes is here, so that settings can be checked, and saved runs opened, without running a loss's code.
This is the only file that knows the objectives by name.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self, get_args

from vlm_finetune.config.section import INDEX, RESUME, Section, setting
from vlm_finetune.utils.errors import UserError

DPO_BETA = 0.1
FROM_PYTHON = "python:"

RowKind = Literal["answer", "pair", "prompt"]


@dataclass(frozen=True)
class ObjectiveNeeds:
    """Says what an objective needs from the rest of the program.

    Other code reads this, and never the objective's name.
    """

    row_kind: RowKind = "answer"
    """What a row must have: an answer, a chosen and a rejected answer, or only a prompt."""
    reference: bool | Literal["if_beta"] = False
    """Whether the loss uses the log-probabilities of the starting model. "if_beta" means: if beta is above 0."""
    default_beta: float = 0.0
    """The value of `objective.effective_beta` when --beta is not given."""
    reads_columns: bool = False
    """Whether the objective reads `Row.columns`, the other columns of a row's record."""

    def __post_init__(self) -> None:
        if self.row_kind not in get_args(RowKind):
            raise ValueError(f"row_kind must be one of {', '.join(get_args(RowKind))}, not {self.row_kind!r}.")

    @property
    def is_supervised(self) -> bool:
        """Return whether the objective teaches the rows' answers.

        The others adjust a model that can already do the task.
        """
        return self.row_kind == "answer"

    @property
    def generates(self) -> bool:
        """Return whether the model generates its own answers during training."""
        return self.row_kind == "prompt"

    @property
    def unit(self) -> str:
        """Return the word for one of the things that --gbs counts."""
        return "row" if self.row_kind == "answer" else self.row_kind

    def default_lr(self, trains_all_weights: bool) -> float:
        """Return the default learning rate. An objective that only adjusts a model takes smaller steps."""
        if self.is_supervised:
            return 2e-5 if trains_all_weights else 2e-4
        return 1e-6 if trains_all_weights else 2e-5


class _BuiltIn:
    """Describes what a built-in objective means for the settings. This base class describes supervised training."""

    needs: ClassVar[ObjectiveNeeds] = ObjectiveNeeds()
    settings_taken: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: "ObjectiveSettings") -> None:
        self.settings = settings

    def plan_lines(self) -> list[tuple[str, str]]:
        return []

    def card_line(self) -> str | None:
        return None

    def conflicts(self) -> Iterator[str]:
        return iter(())


class _Dpo(_BuiltIn):
    needs = ObjectiveNeeds("pair", reference=True, default_beta=DPO_BETA)
    settings_taken = ("beta", "dpo_loss", "sft_weight")

    def plan_lines(self) -> list[tuple[str, str]]:
        text = f"DPO against the starting model, {self.settings.dpo_loss} loss, beta {self.settings.effective_beta:g}"
        if self.settings.sft_weight:
            text += f", and {self.settings.sft_weight:g} of the supervised loss"
        return [("Objective", text)]

    def card_line(self) -> str:
        return f"DPO, {self.settings.dpo_loss} loss, beta {self.settings.effective_beta:g}"

    def conflicts(self) -> Iterator[str]:
        if self.settings.beta == 0:
            yield "Under --objective dpo, --beta must be above 0."


class _Grpo(_BuiltIn):
    needs = ObjectiveNeeds("prompt", reference="if_beta")
    settings_taken = (
        "beta",
        "rewards",
        "generations",
        "max_new_tokens",
        "temperature",
        "train_cut_answers",
        "reasoning",
    )

    def plan_lines(self) -> list[tuple[str, str]]:
        settings = self.settings
        answers = f"{settings.generations} answers of up to {settings.max_new_tokens} tokens"
        weights = f"temperature {settings.temperature:g}, KL weight {settings.effective_beta:g}"
        rewards = " + ".join(f"{reward.weight:g} x {reward.source}" for reward in settings.named_rewards)
        return [("Objective", f"GRPO, {answers} at {weights}"), ("Reward", rewards)]

    def card_line(self) -> str:
        return f"GRPO, rewards {self.settings.weighted_names!r}, beta {self.settings.effective_beta:g}"

    def conflicts(self) -> Iterator[str]:
        if not any(reward.weight for reward in self.settings.named_rewards):
            yield "--objective grpo needs a --reward: a score such as exact_match, or FILE.py:FUNCTION."


_BUILT_IN = {"sft": _BuiltIn, "dpo": _Dpo, "grpo": _Grpo}
BUILT_IN_NEEDS = {name: objective.needs for name, objective in _BUILT_IN.items()}


@dataclass(kw_only=True, slots=True)
class ObjectiveSettings(Section):
    """Chooses what the model learns from: answers, preferences between answers, rewards, or a user's own loss."""

    name: Literal["sft", "dpo", "grpo"] = setting(
        "sft", "Learn from answers, from chosen and rejected answers, or from rewards", INDEX | RESUME, "--objective"
    )
    factory: Callable[..., Any] | None = setting(
        None,
        "Your subclass of Objective, or your function that makes one from the settings",
        INDEX | RESUME,
        is_code=True,
    )
    summary: dict[str, Any] | None = setting(
        None, "What objective.factory needs; a run fills this in, so that it can be opened without that code", INDEX
    )
    beta: float | None = setting(
        None,
        f"DPO's temperature, by default {DPO_BETA}; or GRPO's KL weight, by default 0",
        RESUME,
        "--beta",
        saved_as=("--beta", "effective_beta"),
        minimum=0,
        below=math.inf,
    )
    dpo_loss: Literal["sigmoid", "ipo"] = setting("sigmoid", "The loss function of DPO", RESUME)
    sft_weight: float = setting(
        0.0, "Weight of a supervised loss on the chosen answers, added to DPO's", RESUME, minimum=0, below=math.inf
    )
    rewards: list[str] | None = setting(
        None,
        "GRPO's reward: a score's name or FILE.py:FUNCTION, with =WEIGHT if it is not 1; repeatable",
        RESUME,
        "--reward REWARD",
        saved_as=("--reward", "weighted_names"),
    )
    generations: int = setting(8, "How many answers GRPO samples for each prompt", RESUME, "--generations", minimum=2)
    max_new_tokens: int = setting(
        256, "The most tokens in an answer that GRPO samples", RESUME, "--max-new-tokens", minimum=1
    )
    temperature: float = setting(
        1.0, "The temperature at which GRPO samples answers", RESUME, "--temperature", above=0, below=math.inf
    )
    train_cut_answers: bool = setting(True, "Whether GRPO trains on answers that --max-new-tokens cut", RESUME)
    reasoning: bool = setting(False, "Under GRPO, a thinking model reasons before it answers", INDEX | RESUME)

    @property
    def is_custom(self) -> bool:
        """Return whether the objective is a user's own.

        A saved run that is opened without its code has only the summary.
        """
        return self.factory is not None or self.summary is not None

    @property
    def label(self) -> str:
        """Return the name by which messages refer to the objective."""
        return "objective.factory" if self.is_custom else f"--objective {self.name}"

    @property
    def needs(self) -> ObjectiveNeeds:
        """Return what the objective needs. A user's objective that declares nothing has the needs of `name`."""
        if self.factory is not None:
            factory = self.factory.func if isinstance(self.factory, partial) else self.factory
            declared = getattr(factory, "needs", None)
            if isinstance(declared, ObjectiveNeeds):
                return declared
        elif self.summary is not None:
            return _saved_needs(self.summary)
        return BUILT_IN_NEEDS[self.name]

    @property
    def effective_beta(self) -> float:
        return self.needs.default_beta if self.beta is None else self.beta

    @property
    def needs_reference(self) -> bool:
        """Return whether training must keep the starting weights, to compute their log-probabilities."""
        reference = self.needs.reference
        return self.effective_beta > 0 if reference == "if_beta" else bool(reference)

    @property
    def named_rewards(self) -> list["NamedReward"]:
        return list(map(NamedReward.parse, self.rewards or []))

    @property
    def weighted_names(self) -> list[str]:
        """Return the rewards as `NAME=WEIGHT`.

        Files are left out, so that a run resumes after one was moved or fixed.
        """
        return [f"{reward.name}={reward.weight:g}" for reward in self.named_rewards]

    def record_summary(self, description: str) -> None:
        """Store what later commands must know about a user's objective, as plain data that the run saves."""
        self.summary = {"description": description, **asdict(self.needs)}

    def describe(self) -> list[tuple[str, str]]:
        """Return the plan's lines about the objective, each as a label and a text."""
        if self.summary is not None:
            return [("Objective", str(self.summary.get("description")))]
        return _BUILT_IN[self.name](self).plan_lines()

    def describe_for_card(self) -> str | None:
        """Return one line for the model card, which names no local file. Supervised training has none."""
        if self.summary is not None:
            return repr(self.summary.get("description"))
        return _BUILT_IN[self.name](self).card_line()

    def reading_pairs(self) -> Self:
        """Return a copy under which rows are read as pairs of a chosen and a rejected answer."""
        return replace(self, name="dpo", factory=None, summary=None)

    def conflicts(self) -> Iterator[str]:
        if not self.is_custom:  # a user's objective may read any of these settings
            yield from self._unused_settings()
            yield from _BUILT_IN[self.name](self).conflicts()
        names = [reward.name for reward in self.named_rewards]
        for name in dict.fromkeys(names):
            if "=" in name:
                yield f"--reward {name}: the weight must be a number, as in exact_match=0.5."
            if names.count(name) > 1:
                yield f"Two of the rewards are named {name}. Keep one, or rename a function."

    def _unused_settings(self) -> Iterator[str]:
        """Yield an error message for each setting that is given, and that only other objectives take."""
        for name, declared in self.declared("objective.").items():
            takers = [objective for objective, built_in in _BUILT_IN.items() if name in built_in.settings_taken]
            if takers and self.name not in takers and getattr(self, name) != declared.default:
                options = " or ".join(takers)
                yield f"{declared.label} is for --objective {options}, not {self.name}. Add that, or drop it."


def _saved_needs(summary: dict[str, Any]) -> ObjectiveNeeds:
    try:
        return ObjectiveNeeds(**{field.name: summary[field.name] for field in fields(ObjectiveNeeds)})
    except (KeyError, ValueError) as error:
        raise UserError("objective.summary is not as a run wrote it. Restore it, or set it to none.") from error


class GivenFunction(str):
    """Represents a reward that was given as a Python function. It is also the string under which a recipe saves it."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any], weight: float = 1.0) -> "GivenFunction":
        given = cls(f"{FROM_PYTHON}{getattr(function, '__name__', type(function).__name__).strip('<>')}={weight}")
        given.function = function
        return given

    def __deepcopy__(self, memo: Any) -> "GivenFunction":
        return self


def reward_list(given: Any) -> list[Any] | None:
    """Convert the value of Python's `reward=` keyword into the list that repeated --reward flags would give.

    The value is a name, a function, a list of these, or a dict from these to their weights.
    """
    if given is None:
        return None
    if isinstance(given, dict):
        return [
            GivenFunction.of(reward, weight) if callable(reward) else f"{reward}={weight}"
            for reward, weight in given.items()
        ]
    rewards = given if isinstance(given, list | tuple) else [given]
    return [GivenFunction.of(reward) if callable(reward) else reward for reward in rewards]


@dataclass(frozen=True)
class NamedReward:
    """Represents one parsed value of --reward, which is `NAME` or `FILE.py:FUNCTION`, with an optional `=WEIGHT`."""

    source: str
    weight: float
    function: Callable[..., Any] | None = None

    @classmethod
    def parse(cls, text: str) -> "NamedReward":
        weighted = re.fullmatch(r"(.+)=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d\d?)?)\s*", text)
        source, weight = weighted.groups() if weighted else (text, 1)
        return cls(source.strip(), float(weight), getattr(text, "function", None))

    @property
    def is_code(self) -> bool:
        """Return whether the reward is a user's function, and not one of the built-in scores."""
        return self.source.startswith(FROM_PYTHON) or bool(re.search(r"\.py(:|$)", self.source))

    @property
    def name(self) -> str:
        return self.source.rpartition(":")[2] if self.is_code else self.source
