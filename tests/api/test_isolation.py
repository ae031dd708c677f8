import csv
import logging
import os
import signal
import warnings

import pytest
import torch
from lightning import seed_everything
from tqdm import tqdm

from tests.support.global_state import global_state
from vlm_finetune.utils.isolation import isolated


def test_what_a_failed_call_changed_is_put_back():
    with isolated():  # the imports
        pass
    before = global_state()
    with pytest.raises(KeyError), isolated():
        with isolated():
            seed_everything(3)
        assert not logging.getLogger("transformers").isEnabledFor(logging.WARNING)
        os.environ["PATH"] = ""
        signal.signal(signal.SIGTERM, print)
        warnings.simplefilter("error")
        csv.field_size_limit(5)
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.use_deterministic_algorithms(True)
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        tqdm(disable=True)
        raise KeyError
    assert global_state() == before
