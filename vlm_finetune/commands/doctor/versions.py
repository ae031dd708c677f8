"""Reads the installed packages' versions without importing them, so that they can be shown even if an import fails."""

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
    """Return the versions of Python and of the packages that matter to a run. A missing package has None."""
    found = {name: _version(name) for name in _SHOWN}
    return {"vlm-finetune": __version__, "python": platform.python_version(), **found}


def unmet_requirements() -> Iterator[str]:
    """Yield each requirement of this package that is missing or has a wrong version, such as "torch>=2.11".

    A checkout that is run without being installed declares no requirements.
    """
    package = next(iter(distributions(name="vlm-finetune")), None)
    if package is None:
        return
    for requirement in map(Requirement, package.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found = _version(requirement.name)
            if found is None or not requirement.specifier.contains(found, prereleases=True):
                yield f"{requirement.name}{requirement.specifier}"


def _version(name: str) -> str | None:
    return next((package.version for package in distributions(name=canonicalize_name(name))), None)
