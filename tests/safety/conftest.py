import shutil

import pytest

from tests.support.runs import own_cache, run_here, train_flags


@pytest.fixture(scope="session")
def flags(tiny_model, dataset):
    """Return the flags of a short run. These tests are about files, so they leave out the fast path."""
    return lambda run, *more: train_flags(tiny_model, dataset, run, "--plain", "--max-steps", 2, *more)


@pytest.fixture(scope="session")
def finished(flags, tmp_path_factory):
    """A finished run. Read it, and do not change it."""
    run = tmp_path_factory.mktemp("finished")
    with own_cache(tmp_path_factory):
        assert run_here(*flags(run)) == 0
    return run


@pytest.fixture
def run(finished, tmp_path):
    """A copy of the finished run that a test may change."""
    return shutil.copytree(finished, tmp_path / "run")
