"""Uploading the result."""

from dataclasses import dataclass

from vlm_finetune.config.section import NOTHING, Section, setting


@dataclass(kw_only=True, slots=True)
class HubSettings(Section):
    repo: str | None = setting(None, "Upload the result to this Hub repository", NOTHING, "--push-to-hub REPO")
    private: bool = setting(True, "Keep the repository private", NOTHING)
