"""One optimizer step through the real module, data module and Trainer, with its gradients caught."""

import torch
from lightning import Callback, Trainer

from vlm_finetune import FinetuneDataModule, FinetuneModule


def quiet_trainer(**arguments):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    return Trainer(**({"accelerator": "cpu"} | quiet | arguments))


class _Catch(Callback):
    def on_fit_start(self, trainer, module):
        # A fresh adapter has lora_B at zero, and so no gradient in lora_A.
        noise = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for name, parameter in module.trainable().items():
                if "lora_B" in name:
                    parameter.copy_(0.05 * torch.randn(parameter.shape, generator=noise))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients = {
            name: each.grad.to("cpu", copy=True) for name, each in module.trainable().items() if each.grad is not None
        }


def one_step(settings, **arguments):
    """The module, whose weights the step left alone, and the gradient of each trainable weight."""
    settings.optimizer.lr, settings.trainer.gradient_clip_val = 0.0, None
    settings.data.gbs = settings.data.gbs or 16  # the step has all rows of the tests' small datasets
    module, catch = FinetuneModule(settings, **arguments), _Catch()
    trainer = quiet_trainer(max_steps=1, callbacks=[catch], accelerator=settings.trainer.accelerator, devices=1)
    trainer.fit(module, FinetuneDataModule(settings))
    return module, catch.gradients
