import sys

import pytest

from tests.support.ranks import free_port
from tests.support.runs import assert_same_run, run_process

pytestmark = pytest.mark.slow

SCRIPT = """
import os, signal
import fiddle, lightning, torch, vlm_finetune as vf

class Interrupt(lightning.Callback):
    def __init__(self, caller):
        self.caller = caller

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 0 and trainer.is_global_zero:
            os.kill(self.caller, signal.SIGINT)

print("The script starts")
keywords = dict({keywords}, devices=2)
try:
    vf.train(**keywords, set={{"trainer.callbacks": [fiddle.Config(Interrupt, os.getpid())]}})
except KeyboardInterrupt as stop:
    print(stop)
steps = vf.train(**keywords, strategy="fsdp2", resume=True).summary["steps"]
print("Steps: " + str(steps))  # in one piece, since two ranks may print at once
assert not torch.distributed.is_initialized()
"""


def script(folder, keywords, dataset):
    paths = {"model": keywords["model"], "dataset": dataset, "eval_dataset": dataset, "output_dir": folder / "run"}
    (folder / "mine.py").write_text(SCRIPT.format(keywords=keywords | {name: str(at) for name, at in paths.items()}))
    return folder / "mine.py"


def test_a_plain_script_is_run_once(keywords, dataset, by_command, tmp_path):
    done = run_process(script(tmp_path, keywords, dataset), command=[sys.executable])
    assert done.returncode == 0, done.stdout + done.stderr
    assert [done.stdout.count(text) for text in ("The script starts", "Stopped by SIGINT", "Steps: 3")] == [1, 1, 1]
    assert_same_run(tmp_path / "run", by_command)


def test_under_torchrun_each_rank_gets_the_run(keywords, dataset, by_command, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    done = run_process(script(tmp_path, keywords, dataset), command=torchrun, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [done.stdout.count(text) for text in ("The script starts", "Stopped by SIGINT", "Steps: 3")] == [2, 2, 2]
    assert_same_run(tmp_path / "run", by_command)
