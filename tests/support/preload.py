"""What a run imports, lazily or not. The fork server imports it once for all ranks of all tests."""

from importlib import import_module
from importlib.util import find_spec

import bitsandbytes  # noqa: F401
import transformers

for name in ("commands.train.run", "config.recipe"):
    import_module(f"vlm_finetune.{name}")
for name in ("AutoProcessor", "AutoModelForImageTextToText", "Idefics3ForConditionalGeneration", "Idefics3Processor"):
    getattr(transformers, name)
if find_spec("nemo"):
    import_module("nemo.utils.exp_manager")
    import_module("nemo.core.optim.lr_scheduler")
