"""Scores a trivial rival for tasks of classes: a logistic regression on the mean of each image's frozen features."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from vlm_finetune.data.row import Row
from vlm_finetune.engine.fast_path import STOCK
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.tree.collate import FastCollator
from vlm_finetune.engine.vision.encoder import open_store
from vlm_finetune.models.loading import load_base_model
from vlm_finetune.models.precision import compute_dtype
from vlm_finetune.runs.saved_run import SavedRun


def accuracy(run: SavedRun, training: Sequence[Row], scored: Sequence[Row]) -> float:
    """Fit one classifier for each question on the training rows, and return their accuracy on the scored rows."""
    rows = [*training, *scored]
    features = mean_features(run, rows)
    by_question = defaultdict(list)
    for position, row in enumerate(rows):
        by_question[row.prompt[-1].text].append(position)
    correct = 0
    for positions in by_question.values():
        known = [position for position in positions if position < len(training)]
        unknown = positions[len(known) :]
        if known and unknown:
            answers = classify(features[known], [str(rows[position].answer) for position in known], features[unknown])
            correct += sum(answer == rows[position].answer for answer, position in zip(answers, unknown, strict=True))
    return correct / len(scored)


@torch.no_grad()
def mean_features(run: SavedRun, rows: Sequence[Row]) -> Tensor:
    """Return the mean of the base model's image tokens for each row's first image. Shape: (rows, hidden size)."""
    settings, spec = run.settings, run.encoder.spec
    dtype = compute_dtype(settings.model.precision, run.device.type, spec.config)
    model = load_base_model(run.base_spec, settings.model, dtype, run.device).to(run.device).eval()
    network = Network(model, run.encoder, dtype)
    network.images.store = open_store(model, spec, settings, dtype, cut=None)
    collate, means = FastCollator(run.encoder, dtype, STOCK, network.images.store), []
    for row in rows:
        batch = collate([run.encoder.encode(row)])
        network.images.begin_step(worth_storing=None)
        with torch.autocast(run.device.type, dtype, enabled=dtype != torch.float32):
            found = network.images.features(batch.features, batch.pixels, run.device, in_batches=False)
        image = found[batch.image_order[0]]
        tokens = image["embeds"] if "embeds" in image else image["batched"]
        means.append(tokens.float().flatten(0, -2).mean(0).cpu())
    return torch.stack(means)


def classify(known: Tensor, labels: Sequence[str], unknown: Tensor) -> list[str]:
    """Return a label for each row of `unknown`, from a logistic regression on standardised features.

    The loss is the summed cross-entropy plus half the squared weights, which is scikit-learn's default penalty.
    """
    classes = sorted(set(labels))
    targets = torch.tensor([classes.index(label) for label in labels])
    mean, deviation = known.mean(0), known.std(0, correction=0).clamp(min=1e-6)
    weights = torch.zeros(known.shape[1], len(classes), requires_grad=True)
    bias = torch.zeros(len(classes), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, bias], max_iter=500, line_search_fn="strong_wolfe")

    def logits(features: Tensor) -> Tensor:
        return (features - mean) / deviation @ weights + bias

    def loss_with_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(logits(known), targets, reduction="sum") + weights.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(loss_with_gradients)
    return [classes[number] for number in logits(unknown).argmax(1)]
