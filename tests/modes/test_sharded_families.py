"""Mllama skips whole layers for rows without an image, and a sharded run must not wait for them."""

import pytest

from tests.modes.support import FULL, MODEL
from tests.support.families import BUILDERS
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, run_here, train_flags

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mllama_flags(dataset, tmp_path_factory):
    model = BUILDERS["mllama"](tmp_path_factory.mktemp("mllama"))
    return lambda run, *more: train_flags(model, dataset, run, *FULL, "--epochs", 1, "--mbs", 1, *more)


@pytest.fixture(scope="module")
def expected(mllama_flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("one-device")
    assert run_here(*mllama_flags(run)) == 0
    return run


@pytest.mark.parametrize("strategy", ["fsdp2", "deepspeed"])
def test_mllama_in_full(mllama_flags, expected, tmp_path, strategy):
    train_on_ranks(2, *mllama_flags(tmp_path, "--strategy", strategy, "--gradient-checkpointing"), timeout=100)
    assert_same_run(tmp_path, expected, weights=MODEL)
