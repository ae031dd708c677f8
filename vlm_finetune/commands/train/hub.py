"""Uploads a run's result to the Hub."""

import shlex
import shutil
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from vlm_finetune.config.integrations import HubSettings
from vlm_finetune.config.sharing import public_copy
from vlm_finetune.utils.errors import RunError, UserError, first_line

# An earlier upload of another kind may have left these files, which a loader would prefer to ours or mix with them.
_REPLACED = (
    *("adapter_config.json", "adapter_model.safetensors", "config.json", "generation_config.json"),
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"),
    *("processor_config.json", "chat_template.jinja"),
)


def prepare_repository(settings: HubSettings) -> str:
    """Create the repository and return its full id. Call this before training, so that missing rights show early."""
    repo = str(settings.repo)
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UserError(f"--push-to-hub takes NAME or OWNER/NAME: {first_line(error)}") from error
    if get_token() is None:
        raise UserError("--push-to-hub needs a login. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    try:
        repo = api.create_repo(repo, private=settings.private, exist_ok=True).repo_id
        api.auth_check(repo, write=True)
        is_private = api.model_info(repo).private
    except Exception as error:  # the client's network errors share no base class with its HTTP errors
        raise UserError(
            f"Cannot write to {repo} on the Hub: {first_line(error)}\nCheck the name, and that your token may write."
        ) from error
    if settings.private and not is_private:
        raise UserError(f"{repo} exists and is public. Choose another name, or pass --set hub.private=false.")
    return repo


def upload(result: Path, repo: str) -> str:
    """Upload the public copy of a run's result, and return the repository's address."""
    folder = public_copy(result)
    try:
        commit = HfApi().upload_folder(
            repo_id=repo, folder_path=folder, commit_message="Upload with vlm-finetune", delete_patterns=list(_REPLACED)
        )
    except Exception as error:
        # The copy stays for this command. The result itself may contain local paths and the user's own files.
        retry = ["hf", "upload", repo, str(folder), ".", *(f"--delete={pattern}" for pattern in _REPLACED)]
        raise RunError(
            f"The upload to {repo} failed: {first_line(error)}\nThe result is safe in {result}. "
            f"To try again, run this command, and then delete {folder}:\n  {shlex.join(retry)}"
        ) from error
    shutil.rmtree(folder, ignore_errors=True)
    return str(commit.repo_url)
