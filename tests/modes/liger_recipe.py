"""A recipe that lets Triton's interpreter run Liger's kernels, and notes which ones are launched."""

import os
from pathlib import Path

import fiddle as fdl
from lightning import Callback

from vlm_finetune import default_recipe

RECIPE = ["--recipe", __file__]


def interpreted(launches):
    """Variables for the process that runs `RECIPE`. Triton reads its own when it is imported."""
    return {"TRITON_INTERPRET": "1", "LAUNCHES": str(launches)}


class Interpreter(Callback):
    def setup(self, trainer, module, stage):
        import triton.language as tl
        from liger_kernel.ops import cross_entropy, geglu, rms_norm
        from triton.runtime.interpreter import GridExecutor

        # The interpreter has no libdevice, and leaves float arguments as Python's own.
        rms_norm.rsqrt = lambda x: 1 / tl.sqrt(x)
        geglu.tanh = cross_entropy.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
        launch, self.launched = GridExecutor.__call__, set()

        def noted(executor, *args, **kwargs):
            self.launched.add(executor.fn.__name__)
            args = [_Float(each) if isinstance(each, float) else each for each in args]
            return launch(executor, *args, **kwargs)

        GridExecutor.__call__ = noted

    def on_train_start(self, trainer, module):
        self.launched.clear()

    def on_train_end(self, trainer, module):
        Path(os.environ["LAUNCHES"]).write_text(" ".join(sorted(self.launched)))


class _Float(float):
    def to(self, dtype):
        return float(self)


def recipe():
    config = default_recipe()
    config.trainer.callbacks = [fdl.Config(Interpreter)]
    return config
