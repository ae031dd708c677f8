"""Runs the start-up comparison, which checks the fast path against the stock forward pass of the user's own model.

Before the first step, a few made-up rows go through both. Any optimization that changes the logits, the loss or the
gradients by more than rounding is switched off, with a reason that the user sees. `probe.py` measures the errors,
and this file decides what to keep.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial

import torch

from vlm_finetune.engine.fast_path import DECODING, FastPath
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.probe import Agree, Errors, Probe, Trial, probing
from vlm_finetune.utils.errors import first_line

TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
"""The largest error of one row's logits, relative to the spread of the stock logits. It applies to the loss too."""
GRADIENT_TOLERANCES = 3
"""A gradient may be off by this many tolerances, since it includes the rounding of the forward and backward passes."""

_NOISE_MARGIN = 3
"""A model that amplifies rounding may be off by this many times its own noise, and at most by this many tolerances."""
_HIGHEST_LIMIT = 0.75
"""No noise raises a limit above this. A gradient that is all zeros has an error of 1, and must never pass."""

_OVERFLOWS = "its gradients are not finite, unlike the stock ones"


def verified(
    network: Network, wanted: FastPath, tolerance: float, agree: Agree, trial: Trial | None = None, answers: bool = True
) -> FastPath:
    """Return `wanted` without each part and shortcut that disagrees with the stock pass, and with the measured errors.

    Without `trial`, only the forward pass is compared. If `answers` is false, the code that only generation uses is
    not compared. If the stock pass gives nothing to compare with, such as a zero gradient, everything is switched off.
    Call this on every rank.
    """
    if not wanted.on and not wanted.taken:
        return wanted
    limits = Errors(tolerance, tolerance, GRADIENT_TOLERANCES * tolerance)
    with probing(network, wanted.takes("tower_batches"), trial, agree) as probe:
        if probe.why_no_reference:
            return _all_off(wanted, f"it cannot be checked, since {probe.why_no_reference}")
        checker = _Checker(probe, agree, has_backward=trial is not None)

        @cache  # measuring the noise takes a pass, which most models never need
        def widened_limits() -> Errors:
            return _widened(limits, probe.rounding_noise())

        path = wanted
        if not checker.whole_path_passes(wanted, limits, answers):
            path = checker.largest_passing_path(wanted, widened_limits())
        if answers and path.decodes:
            measure = cache(partial(probe.decoding_errors, path))
            if checker.mismatch(measure, limits):
                reason = checker.mismatch(measure, widened_limits())
                if reason:
                    path = path.dropping(DECODING, reason)
        return replace(path, errors=checker.accepted_errors)


def up_to(path: FastPath, untried: list[str]) -> FastPath:
    """Return `path` with no shortcuts, and with the parts in `untried` switched off."""
    return FastPath(dict.fromkeys(untried, "not tried yet") | path.off)


class _Checker:
    """Compares fast paths with the stock pass. All ranks make the same calls, and get the same results."""

    def __init__(self, probe: Probe, agree: Agree, has_backward: bool) -> None:
        self._probe = probe
        self._agree = agree
        self._has_backward = has_backward
        self.accepted_errors: dict[str, float] = {}
        """The errors, on this rank, of the last path that `path_mismatch` has accepted."""

    def whole_path_passes(self, wanted: FastPath, limits: Errors, answers: bool) -> bool:
        """Return whether the path is within the limits with all of its parts and shortcuts at once."""
        if self.path_mismatch(wanted, limits):
            return False
        if not (answers and wanted.taken):
            return True
        # Stock `generate` takes few of the shortcuts, so the parts must also be right without them.
        parts_alone = replace(wanted, shortcuts=())
        return not self.mismatch(partial(self._probe.errors, parts_alone, backward=False), limits)

    def largest_passing_path(self, wanted: FastPath, limits: Errors) -> FastPath:
        """Add the parts and then the shortcuts one at a time, and keep each that leaves the path within the limits."""
        self.accepted_errors = {}
        path = replace(wanted, shortcuts=())
        for number, part in enumerate(wanted.on):
            if part not in path:  # it depends on a part that has just been switched off
                continue
            reason = self.path_mismatch(up_to(path, wanted.on[number + 1 :]), limits)
            if reason:
                path = path.without(part, reason)
        for shortcut in wanted.shortcuts:
            longer = replace(path, shortcuts=(*path.shortcuts, shortcut))
            reason = self.path_mismatch(longer, limits) if longer.takes(shortcut) else None
            path = path.dropping(shortcut, reason) if reason else longer
        return path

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
        """Call `measure`, and return why its errors are too large on any rank, or None if all ranks pass."""
        return self._agree(_mismatch_on_this_rank(measure, limits))


def _mismatch_on_this_rank(measure: Callable[[], Errors], limits: Errors) -> str | None:
    """Call `measure`, and return why it failed or why its errors are too large. Return None if all is well."""
    try:
        errors = measure()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # the stock pass did not raise, so the fast path is at fault
        return f"it fails on this model ({type(failure).__name__}: {first_line(failure)})"
    # Each test is written as `not error <= limit`, so that NaN fails it.
    if not errors.logits <= limits.logits:
        return f"its logits differ from the stock forward pass by {errors.logits:.1e}"
    if not errors.loss <= limits.loss:
        return f"its loss differs from the stock one by {errors.loss:.1e}"
    if not math.isfinite(errors.gradient):
        return _OVERFLOWS
    if not errors.gradient <= limits.gradient:
        return f"its gradients differ from the stock backward pass by {errors.gradient:.1e}"
    return None


def _all_off(wanted: FastPath, reason: str) -> FastPath:
    """Return a path in which every part and shortcut of `wanted` is switched off for this reason."""
    off = wanted.off | dict.fromkeys(wanted.on, reason)
    return FastPath(off, dropped=wanted.dropped | dict.fromkeys(wanted.taken, reason))


def _widened(limits: Errors, noise: Errors) -> Errors:
    """Return higher limits for a model whose stock pass moves by `noise` through rounding alone."""

    def widen(limit: float, measured_noise: float) -> float:
        if not math.isfinite(measured_noise):
            return limit
        return min(max(limit, _NOISE_MARGIN * measured_noise), _NOISE_MARGIN * limit, _HIGHEST_LIMIT)

    logits = widen(limits.logits, noise.logits)
    return Errors(logits, logits, widen(limits.gradient, noise.gradient))
