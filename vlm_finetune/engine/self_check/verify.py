"""Decides which of the fast path equals the stock pass, on the user's own model, before the first step."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial

import torch

from vlm_finetune.engine.fast_path import DECODING, FastPath
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.self_check.cheap_tower import can_be_short
from vlm_finetune.engine.self_check.probe import Agree, Errors, Probe, Trial, probing
from vlm_finetune.utils.errors import first_line

TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
"""The most that one row's logits may differ from the stock ones, relative to their spread. The loss has the same."""
GRADIENT_TOLERANCES = 3
"""A gradient has the rounding of both passes in it, and is allowed this many tolerances."""

# A model that amplifies rounding is allowed this many times its own noise, and at most this many tolerances.
_NOISE_MARGIN = 3
_HIGHEST_LIMIT = 0.75
"""No noise raises a limit above this. A gradient that is all zeros has an error of 1, and must never pass."""

FAILS = "it fails on this model"
"""How the reason begins where a trial raised an exception."""
_OVERFLOWS = "its gradients are not finite, unlike the stock ones"


class _Judge:
    """Compares paths with the stock pass, on all ranks at once."""

    def __init__(self, probe: Probe, agree: Agree, has_backward: bool) -> None:
        self._probe, self._agree, self._has_backward = probe, agree, has_backward
        self.accepted_errors: dict[str, float] = {}
        """The errors of the last path that `path_mismatch` has accepted, on this rank."""

    def path_mismatch(self, path: FastPath, limits: Errors) -> str | None:
        """Return why the path's logits, loss or gradients are beyond the limits, or None if they are within."""
        while True:
            measure = cache(partial(self._probe.errors, path))
            reason = self.mismatch(measure, limits)
            # Rows that share a prefix add up their gradients there, so fp16 can overflow where the stock pass did not.
            if reason != _OVERFLOWS or not self._probe.lower_loss_scale():
                break
        if reason is None:
            self.accepted_errors = asdict(measure()) if self._has_backward else {"logits": measure().logits}
        return reason

    def mismatch(self, measure: Callable[[], Errors], limits: Errors) -> str | None:
        return self._agree(_mismatch(measure, limits))


def verified(
    network: Network, wanted: FastPath, tolerance: float, agree: Agree, trial: Trial | None = None, answers: bool = True
) -> FastPath:
    """Return `wanted` without each part and shortcut that disagrees with the stock pass, and with the measured errors.

    Without `trial`, only the forward pass is compared. Without `answers`, nothing that only generation uses.
    Where the stock pass gives nothing to compare with, everything is switched off.
    """
    if not wanted.on and not wanted.taken:
        return wanted
    limits = Errors(tolerance, tolerance, GRADIENT_TOLERANCES * tolerance)
    if errors := _errors_in_a_sketch(network, wanted, limits, agree, trial, answers):
        return replace(wanted, errors=errors)
    with probing(network, wanted.takes("tower_batches"), trial, agree) as probe:
        if probe.why_no_reference:
            return _all_off(wanted, f"it cannot be checked, since {probe.why_no_reference}")
        judge = _Judge(probe, agree, trial is not None)
        widened = cache(lambda: _widened(limits, probe.rounding_noise()))
        path = wanted
        if not _whole_path_holds(probe, judge, wanted, limits, answers):
            judge.accepted_errors = {}
            path = _what_holds(judge, wanted, widened())
        if answers and path.decodes:
            decoding = cache(partial(probe.decoding_errors, path))
            if judge.mismatch(decoding, limits) and (reason := judge.mismatch(decoding, widened())):
                path = path.dropping(DECODING, reason)
        return replace(path, errors=judge.accepted_errors)


def _whole_path_holds(probe: Probe, judge: _Judge, wanted: FastPath, limits: Errors, answers: bool) -> bool:
    if judge.path_mismatch(wanted, limits):
        return False
    if not (answers and wanted.taken):
        return True
    # Stock `generate` takes few of the shortcuts, so the parts must also hold without them.
    return not judge.mismatch(partial(probe.errors, replace(wanted, shortcuts=()), backward=False), limits)


def _what_holds(judge: _Judge, wanted: FastPath, limits: Errors) -> FastPath:
    """Add the parts and then the shortcuts one at a time, and keep each with which the path is within the limits."""
    path = replace(wanted, shortcuts=())
    for number, part in enumerate(wanted.on):
        if part in path and (reason := judge.path_mismatch(up_to(path, wanted.on[number + 1 :]), limits)):
            path = path.without(part, reason)
    for shortcut in wanted.shortcuts:
        longer = replace(path, shortcuts=(*path.shortcuts, shortcut))
        reason = judge.path_mismatch(longer, limits) if longer.takes(shortcut) else None
        path = path.dropping(shortcut, reason) if reason else longer
    return path


def _all_off(wanted: FastPath, reason: str) -> FastPath:
    off = wanted.off | dict.fromkeys(wanted.on, reason)
    return FastPath(off, dropped=wanted.dropped | dict.fromkeys(wanted.taken, reason))


def _errors_in_a_sketch(
    network: Network, wanted: FastPath, limits: Errors, agree: Agree, trial: Trial | None, answers: bool
) -> dict[str, float] | None:
    """Run the trials with a short vision tower, and return the errors if they settle the matter.

    In 16 bits on a CPU, the whole tower would be most of the cost. The short one counts only if all trials pass,
    by limits that are not widened, and that another image would break.
    """
    on_cpu = network.device.type == "cpu"
    if network.dtype == torch.float32 or not on_cpu or not can_be_short(network, wanted.takes("tower_batches")):
        return None
    with probing(network, False, trial, agree, is_sketch=True) as probe:
        if probe.why_no_reference:
            return None
        if agree(None if probe.image_effect() > limits.logits else "wrong features would not show"):
            return None
        judge = _Judge(probe, agree, trial is not None)
        if not _whole_path_holds(probe, judge, wanted, limits, answers):
            return None
        if answers and wanted.decodes and judge.mismatch(partial(probe.decoding_errors, wanted), limits):
            return None
        return judge.accepted_errors


def up_to(path: FastPath, untried: list[str]) -> FastPath:
    return FastPath(dict.fromkeys(untried, "not tried yet") | path.off)


def _mismatch(measure: Callable[[], Errors], limits: Errors) -> str | None:
    try:
        errors = measure()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # whatever it is, the stock pass did not have it
        return f"{FAILS} ({type(failure).__name__}: {first_line(failure)})"
    if not errors.logits <= limits.logits:
        return f"its logits differ from the stock forward pass by {errors.logits:.1e}"
    if not errors.loss <= limits.loss:
        return f"its loss differs from the stock one by {errors.loss:.1e}"
    if not math.isfinite(errors.gradient):
        return _OVERFLOWS
    if not errors.gradient <= limits.gradient:
        return f"its gradients differ from the stock backward pass by {errors.gradient:.1e}"
    return None


def _widened(limits: Errors, noise: Errors) -> Errors:
    def widen(limit: float, own: float) -> float:
        if not math.isfinite(own):  # the noise could not be measured
            return limit
        return min(max(limit, _NOISE_MARGIN * own), _NOISE_MARGIN * limit, _HIGHEST_LIMIT)

    logits = widen(limits.logits, noise.logits)
    return Errors(logits, logits, widen(limits.gradient, noise.gradient))
