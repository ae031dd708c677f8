"""What the tests of several modes share."""

import shutil

import torch

from vlm_finetune.runs.folder import RunFolder

MODEL = "model/model.safetensors"
ADAPTER = "adapter/adapter_model.safetensors"
FULL = ("--full", "--set", "optimizer.eps=1e-4")  # or Adam blows the rounding noise in a key bias up to a whole step


def stopped_copy(run, folder, step):
    """A finished run as it stood when it had saved the checkpoint of `step`."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("model", "adapter", "summary.json"))
    copy = RunFolder(folder)
    assert step in copy.checkpoint_steps()
    for later in copy.checkpoint_steps():
        if later > step:
            shutil.rmtree(copy.checkpoint(later))
    return folder


def changed_parts(weights, original):
    assert weights.keys() == original.keys()
    changed = [name for name in original if not torch.equal(weights[name], original[name])]
    return {name.removeprefix("model.").partition(".")[0] for name in changed}
