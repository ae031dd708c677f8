"""Uploading the result."""

from dataclasses import dataclass

from vlm_finetune.config.section import Section, setting


@dataclass(kw_only=True, slots=True)
class HubSettings(Section):
    repo: str | None = setting(None, "Upload the result to this Hub repository", flag="--push-to-hub", metavar="REPO")
    private: bool = setting(True, "Keep the repository private")
