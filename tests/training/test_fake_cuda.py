"""Runs the CUDA branches on fake CUDA tensors, in a process of its own."""

import sys

import pytest
import torch

from tests.support.runs import ROOT, run_process


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch, though no GPU")
def test_cuda_branches_run_on_a_fake_gpu(tmp_path):
    cases = ["tests/training/fake_cuda_cases.py", "tests/gpu/test_cuda.py::test_varlen_kernel_equals_masked_attention"]
    options = ["-p", "tests.support.fake_cuda", "-p", "no:cacheprovider", "--tb=short", f"--basetemp={tmp_path / 'in'}"]
    done = run_process(*options, *cases, command=[sys.executable, "-m", "pytest"], cwd=ROOT, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
