"""What is installed, read without importing it, so that it can be shown even where an import fails."""

import platform
from collections.abc import Iterator
from importlib.metadata import distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vlm_finetune import __version__

_SHOWN = (
    *("torch", "torchvision", "lightning", "transformers", "peft", "accelerate", "huggingface-hub", "datasets"),
    *("numpy", "pillow", "pyarrow", "bitsandbytes", "liger-kernel", "deepspeed", "wandb"),
)


def installed_versions() -> dict[str, str | None]:
    found = {name: _version(name) for name in _SHOWN}
    return {"vlm-finetune": __version__, "python": platform.python_version(), **found}


def unmet_requirements() -> Iterator[str]:
    """A checkout that is run without being installed declares none."""
    own = next(iter(distributions(name="vlm-finetune")), None)
    for requirement in map(Requirement, own.requires or () if own else ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found = _version(requirement.name)
            if found is None or not requirement.specifier.contains(found, prereleases=True):
                yield f"{requirement.name}{requirement.specifier}"


def _version(name: str) -> str | None:
    return next((each.version for each in distributions(name=canonicalize_name(name))), None)
