"""An older torchvision has no Lanczos filter. SmolVLM gets the same pixels all the same."""

import pickle
import zlib

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torchvision.transforms.v2 import functional

from tests.support.tiny import HAS_LANCZOS, save_tiny_idefics
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models.families import lanczos
from vlm_finetune.models.spec import load_spec


@pytest.mark.skipif(not HAS_LANCZOS, reason="needs torchvision 0.27")
@pytest.mark.parametrize("seed", range(20))
def test_equals_torchvision(seed):
    rng = np.random.RandomState(seed)
    old, new = (np.exp(rng.uniform(0, 6, 2)).astype(int).tolist() for _ in range(2))
    image = rng.randint(0, 256, (3, *old), dtype=np.uint8)
    expected = functional.resize(torch.tensor(image), new, functional.InterpolationMode.LANCZOS, antialias=True)
    assert np.array_equal(lanczos.resize(image, *new), expected.numpy())


def test_pixels_are_the_same_on_every_stack(tmp_path):
    """The checksum is that of the stock processor with torchvision 0.29."""
    folder = save_tiny_idefics(tmp_path, resample=Image.Resampling.LANCZOS)
    processor = pickle.loads(pickle.dumps(load_spec(ModelSettings(name=str(folder))).processor))
    image = Image.fromarray(np.random.RandomState(0).randint(0, 256, (150, 97, 3), dtype=np.uint8))
    pixels = processor.image_processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"]
    assert zlib.crc32(pixels.byte().numpy().tobytes()) == 3160545914
    processor.save_pretrained(tmp_path / "saved")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "saved").to_dict() == processor.to_dict()
