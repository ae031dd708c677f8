"""What is learned: answers, preferences between answers, or rewards."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from vlm_finetune.config.section import INDEX, RESUME, Section, setting

DPO_BETA = 0.1
FROM_PYTHON = "python:"
_ONLY_FOR = {
    "dpo": ("dpo_loss", "sft_weight"),
    "grpo": ("rewards", "generations", "max_new_tokens", "temperature", "train_cut_answers", "reasoning"),
}


class GivenFunction(str):
    """A reward from Python. A recipe saves only its name."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any], weight: float = 1.0) -> "GivenFunction":
        given = cls(f"{FROM_PYTHON}{getattr(function, '__name__', type(function).__name__).strip('<>')}={weight}")
        given.function = function
        return given

    def __deepcopy__(self, memo: Any) -> "GivenFunction":
        return self


def reward_list(given: Any) -> list[Any] | None:
    """As `--reward` would give them, from the forms that Python's `reward=` takes."""
    if given is None:
        return None
    if isinstance(given, dict):
        return [GivenFunction.of(each, w) if callable(each) else f"{each}={w}" for each, w in given.items()]
    listed = given if isinstance(given, list | tuple) else [given]
    return [GivenFunction.of(each) if callable(each) else each for each in listed]


@dataclass(frozen=True)
class NamedReward:
    """As `--reward` gives it: `NAME` or `FILE.py:FUNCTION`, and perhaps `=WEIGHT`."""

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
        return self.source.startswith(FROM_PYTHON) or bool(re.search(r"\.py(:|$)", self.source))

    @property
    def name(self) -> str:
        return self.source.rpartition(":")[2] if self.is_code else self.source


@dataclass(frozen=True)
class ObjectiveNeeds:
    """What an objective needs from the rest of the program. Other code reads this, and never the objective's name."""

    row_kind: Literal["answer", "pair", "prompt"] = "answer"
    """What a row must have: an answer, a chosen and a rejected answer, or only a prompt."""
    is_supervised: bool = True
    """Whether it teaches the rows' answers. False where it adjusts a model that can already do the task."""

    @property
    def generates(self) -> bool:
        """Whether the model generates its own answers during training."""
        return self.row_kind == "prompt"


_NEEDS = {"sft": ObjectiveNeeds(), "dpo": ObjectiveNeeds("pair", False), "grpo": ObjectiveNeeds("prompt", False)}


@dataclass(kw_only=True, slots=True)
class ObjectiveSettings(Section):
    name: Literal["sft", "dpo", "grpo"] = setting(
        "sft", "Learn from answers, from chosen and rejected answers, or from rewards", INDEX | RESUME, "--objective"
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
    dpo_loss: Literal["sigmoid", "ipo"] = setting("sigmoid", "DPO's loss", RESUME)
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
    generations: int = setting(8, "GRPO's answers for each prompt", RESUME, "--generations", minimum=2)
    max_new_tokens: int = setting(256, "The longest answer that GRPO draws", RESUME, "--max-new-tokens", minimum=1)
    temperature: float = setting(1.0, "How GRPO draws answers", RESUME, "--temperature", above=0, below=math.inf)
    train_cut_answers: bool = setting(True, "Whether GRPO trains on answers that --max-new-tokens cut", RESUME)
    reasoning: bool = setting(False, "Under GRPO, a thinking model reasons before it answers", INDEX | RESUME)

    @property
    def needs(self) -> ObjectiveNeeds:
        return _NEEDS[self.name]

    @property
    def effective_beta(self) -> float:
        return DPO_BETA * (self.name == "dpo") if self.beta is None else self.beta

    @property
    def named_rewards(self) -> list[NamedReward]:
        return list(map(NamedReward.parse, self.rewards or []))

    @property
    def weighted_names(self) -> list[str]:
        """Without files: one that is moved, or mended after it stopped a run, is the same reward."""
        return [f"{reward.name}={reward.weight:g}" for reward in self.named_rewards]

    @property
    def needs_reference(self) -> bool:
        return self.name != "sft" and self.effective_beta > 0

    def conflicts(self) -> Iterator[str]:
        declared = self.declared("objective.")
        given = [name for name, each in declared.items() if getattr(self, name) != each.default]
        for objective, own in _ONLY_FOR.items():
            for name in (name for name in own if name in given and self.name != objective):
                yield f"{declared[name].label} is for --objective {objective}, not {self.name}. Add that, or drop it."
        if self.name == "sft" and self.beta is not None:
            yield "--beta is for --objective dpo or grpo. Add one, or drop it."
        if self.name == "dpo" and self.beta == 0:
            yield "Under --objective dpo, --beta must be above 0."
        if self.name == "grpo" and not any(reward.weight for reward in self.named_rewards):
            yield "--objective grpo needs a --reward: a score such as exact_match, or FILE.py:FUNCTION."
        names = [reward.name for reward in self.named_rewards]
        for name in (name for name in names if "=" in name):
            yield f"--reward {name}: the weight must be a number, as in exact_match=0.5."
        if twice := next((name for name in names if names.count(name) > 1), None):
            yield f"Two of the rewards are named {twice}. Keep one, or rename a function."
