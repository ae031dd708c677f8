"""Linear attention and short convolutions on the tree: no state crosses rows, and a shared prefix hands its own on."""

import random
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support import rewards
from tests.support.data import chat, draw
from tests.support.families import save_tiny_causal, save_tiny_qwen3_5
from tests.support.reference import relative_error
from tests.support.runs import assert_same_run, column, make_settings, run_here, train_flags
from tests.support.stock import FRAMES, step_equals_stock
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import speed_up
from vlm_finetune.engine.tree.attention import TreeLayout
from vlm_finetune.engine.tree.decoding import DecodingCache
from vlm_finetune.engine.tree.mixers import TreeMixers
from vlm_finetune.engine.tree.prefix_tree import build_tree
from vlm_finetune.engine.tree.recurrence import TreeScan
from vlm_finetune.models.families.masks import MIXERS, why_mask_is_unknown
from vlm_finetune.models.loading import load_trainable_model
from vlm_finetune.models.spec import load_spec

DELTA = {
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
}
CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 16}
INDEXER = {"head_dim": 32, "indexer_head_dim": 32, "indexer_n_heads": 32, "indexer_budget": 16}
TEXT_MODELS = {
    "qwen4_text": {**DELTA, **INDEXER},
    "qwen4_moe_text": {**DELTA, **SHARED_EXPERT, **INDEXER},
    "qwen3_5_text": {**DELTA, "head_dim": 32},
    "qwen3_5_moe_text": {**DELTA, **SHARED_EXPERT, "head_dim": 32},
    "qwen3_next": {**DELTA, **SHARED_EXPERT, "head_dim": 32},
    "lfm2": CONV,
    "lfm2_moe": {**CONV, **EXPERTS, "num_dense_layers": 1},
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """A fresh model forgets its state within a token or two, which would hide a leak. These remember."""

    def build(name):
        if name in TEXT_MODELS and name not in hf.CONFIG_MAPPING:
            pytest.skip("this version of transformers lacks the model")
        folder, options = tmp_path_factory.mktemp(name), TEXT_MODELS.get(name)
        save_tiny_causal(folder, name, **options) if options else save_tiny_qwen3_5(folder, **DELTA)
        weights = load_file(folder / "model.safetensors")
        for key in (key for key in weights if key.endswith("A_log")):
            weights[key], weights[key.replace("A_log", "dt_bias")] = torch.linspace(-6, -3, 4), torch.ones(4)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder

    return cache(build)


def network_of(model, dtype=torch.float32, **values):
    settings = make_settings(model, "unused", **values)
    spec = load_spec(settings.model)
    return Network(load_trainable_model(spec, settings, dtype), RowEncoder(spec), dtype), settings


def random_rows(seed, most=8):
    """Each continues a part of an earlier one, by nothing, by less than a convolution reaches, or by chunks."""
    rng, rows = random.Random(seed), [[]]
    for _ in range(rng.randint(3, most)):
        earlier = rng.choice(rows)
        start = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        added = rng.choice([0, 1, 2, 20, 70, 140]) if len(start) > 1 else rng.choice([2, 30, 70])
        rows.append(start + rng.choices(range(20, 40), k=added))
    return [np.array(row) for row in rows[1:]]


def all_labelled(network, rows):
    return network.collator()([EncodedRow("row", "", row, np.arange(len(row)) > 0, (), ()) for row in rows])


def scan_of(tree):
    return TreeScan(TreeLayout(tree, np.zeros(len(tree), bool), bool, torch.device("cpu")), torch.device("cpu"))


def running_sum(calls, values, initial_state, output_final_state):
    calls.append(values.shape[:2])
    sums = values.cumsum(1) + (0 if initial_state is None else initial_state[:, None])
    return sums, sums[:, -1] if output_final_state else None


@pytest.mark.parametrize("seed", range(40))
def test_each_node_gets_what_its_row_alone_gives(seed):
    tree = build_tree(random_rows(seed, most=20), share_prefixes=seed % 4 > 0)
    torch.manual_seed(seed)
    scan, values, width = scan_of(tree), torch.randint(1, 99, (len(tree), 2)), 1 + seed % 5
    convolution = torch.nn.Conv1d(2, 2, width, padding=width - 1, groups=2)
    sums, convolved = scan.recur(partial(running_sum, []), [values]), scan.convolve(convolution, values.float())
    for path in tree.paths:
        assert torch.equal(sums[path], values[path].cumsum(0))
        torch.testing.assert_close(convolved[path], convolution(values[path].float().T).T[: len(path)])


def test_an_image_is_scanned_once_and_a_long_row_pads_no_other():
    rows = [np.array([1, 2, *[10 + image] * 300, 3, *[20 + n] * 20]) for image in range(2) for n in range(5)]
    tree, calls = build_tree([*rows, np.array([1, 2, *[9] * 4000])]), []
    scan_of(tree).recur(partial(running_sum, calls), [torch.ones(len(tree), 1)])
    assert calls == [(1, 4002), (2, 303), (10, 20)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", sorted(MIXERS))
def test_random_trees_have_the_stock_loss_and_every_gradient(model_of, name, seed):
    network, _ = network_of(model_of(name), model__full=True, model__gradient_checkpointing=bool(seed))
    network.train().path = FastPath()
    rows = random_rows(f"{name} {seed}")
    with network.passes():
        found = network(all_labelled(network, rows))
        found.sum().backward()
    gradients = {key: each.grad for key, each in network.named_parameters()}
    network.zero_grad()
    alone = [torch.from_numpy(row)[None] for row in rows]
    expected = torch.cat(
        [network.base(ids, use_cache=False).logits.log_softmax(-1)[0, :-1].gather(1, ids.T[1:])[:, 0] for ids in alone]
    )
    expected.sum().backward()
    assert relative_error(found, expected) < 1e-5
    for key, each in network.named_parameters():
        assert ".indexer." in key or relative_error(gradients[key], each.grad) < 1e-4, key


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", sorted(MIXERS))
@torch.no_grad()
def test_decoding_continues_each_prompt_of_a_random_tree_as_the_stock_model_does(model_of, name, seed):
    """A prompt may end inside another row, and answers join and leave at different steps."""
    network, _ = network_of(model_of(name))
    network.eval().path = FastPath()
    *prompts, scored = (EncodedRow("row", "", row, np.arange(len(row)) > 0, (), ()) for row in random_rows(seed))
    rows, found, cache = [list(prompt.input_ids) for prompt in prompts], [], DecodingCache()
    with network.passes():
        prefixes = network.prefill(prompts, [scored])[2]
        cursors = cache.admit(prefixes, range(len(prompts)))
        for step in range(7):
            taking_part = [number for number in range(len(rows)) if (step + number) % 3]
            logits = network.decode([20 + step] * len(taking_part), cache.step([cursors[n] for n in taking_part]))
            for number, row_logits in zip(taking_part, logits, strict=True):
                rows[number] = [*rows[number], 20 + step]
                found.append((rows[number], row_logits))
    for row, logits in found:
        assert relative_error(logits, network.base(torch.tensor([row]), use_cache=False).logits[0, -1]) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "lfm2"])
def test_any_tree_makes_the_same_module_calls(model_of, name):
    """ZeRO-3 gathers a module's weights at each call, on all ranks together."""
    network, calls = network_of(model_of(name))[0], []
    network.path = FastPath()
    for module in network.modules():
        module.register_forward_pre_hook(lambda module, _: calls[-1].append(module))
    for rows in ([np.arange(20, 25)], random_rows(0, most=20)):
        calls.append([])
        with network.passes(), torch.no_grad():
            network(all_labelled(network, rows))
    assert calls[0] == calls[1] != []


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_a_step_packs_and_the_start_up_comparison_accepts_decoding(model_of, tmp_path, name):
    images = [draw(tmp_path / "0.png", 0).name] * (name not in TEXT_MODELS)
    asked = {"What is it?": "red", "What colour is this?": "blue one"}
    rows = [chat([None, text] if images else "one two " * 9 + text, asked[text], images=images) for text in asked]
    module, _ = step_equals_stock(model_of(name), FRAMES["qwen3_5"], [*rows, chat("Say hi.", "Hi!")], tmp_path)
    path = module.network.path
    assert path.on[-3:] == ["packing", "shared_prefix", "sparse_logits"]
    assert path.decodes and not path.dropped


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_answers_branch_from_their_prompt(model_of, tmp_path, objective):
    rows = (rewards.pair_file if objective == "dpo" else rewards.prompt_file)(tmp_path)
    drawing = ["--generations", 3, "--max-new-tokens", 4, "--reward", rewards.named(rewards.vowels)]
    words = ["--objective", objective, "--max-steps", 2, "--disable-ckpt", *drawing * (objective == "grpo")]
    words += ["--set", "optimizer.name=sgd"]  # its weights are the gradients' sums, where Adam's magnify rounding
    for run, more in (("fast", []), ("plain", ["--plain"])):
        assert run_here(*train_flags(model_of("qwen3_5"), rows, tmp_path / run, *words, *more)) == 0
    assert_same_run(tmp_path / "fast", tmp_path / "plain", zero=1e-6)
    assert sum(column(tmp_path / "fast", "computed_tokens")) < 0.6 * sum(column(tmp_path / "plain", "computed_tokens"))


def state_crosses_rows(patch):
    patch.setattr(TreeScan, "recur", lambda _, kernel, inputs: kernel(*(each[None] for each in inputs))[0][0])


def convolution_crosses_rows(patch):
    patch.setattr(TreeScan, "convolve", lambda _, convolution, states: convolution(states.T).T[: len(states)])


def stock_mixers_run_on_the_tree(patch):
    patch.setattr(TreeMixers, "forwards", lambda *_: {})


def kernel_gives_its_state_no_gradient(patch):
    def wrong(*inputs, real=modeling_qwen3_5.torch_chunk_gated_delta_rule, **options):
        output, state = real(*inputs, **options)
        return output, None if state is None else state.detach()

    patch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", wrong)


UNPACKED, UNSHARED = ["packing", "shared_prefix"], ["shared_prefix"]


@pytest.mark.parametrize(
    ("name", "dtype", "fault", "off", "reason"),
    [
        ("qwen3_5", torch.bfloat16, lambda _: None, [], ""),
        ("qwen3_5", torch.float32, state_crosses_rows, UNPACKED, "logits differ"),
        ("qwen3_5", torch.bfloat16, state_crosses_rows, UNPACKED, "logits differ"),
        ("qwen3_5", torch.bfloat16, convolution_crosses_rows, UNPACKED, "logits differ"),
        ("lfm2", torch.float32, convolution_crosses_rows, UNPACKED, "logits differ"),
        ("lfm2", torch.bfloat16, stock_mixers_run_on_the_tree, UNPACKED, "2 of its 3 layers"),
        ("qwen3_5", torch.bfloat16, kernel_gives_its_state_no_gradient, UNSHARED, "loses the gradient"),
    ],
)
def test_the_comparison_catches_a_wrong_state(model_of, monkeypatch, name, dtype, fault, off, reason):
    network, settings = network_of(model_of(name), dtype, fast__shortcuts=False)

    @contextmanager
    def trial():
        yield (gradients := {})
        gradients |= {key: each.grad for key, each in network.named_parameters() if each.grad is not None}
        network.zero_grad()

    fault(monkeypatch)
    speed_up(network, settings, "training", trial=trial)
    assert [part for part in network.path.off if part != "vision_cache"] == off
    assert all(reason in network.path.off[part] for part in off)


def test_even_a_text_model_s_short_probe_hands_a_state_on(model_of, monkeypatch):
    network, settings = network_of(model_of("qwen3_5_text"), torch.bfloat16, fast__shortcuts=False)
    real = partial(modeling_qwen3_5.torch_chunk_gated_delta_rule, initial_state=None)
    monkeypatch.setattr(
        modeling_qwen3_5, "torch_chunk_gated_delta_rule", lambda *inputs, initial_state, **rest: real(*inputs, **rest)
    )
    speed_up(network, settings, "scoring")
    assert "packing" in network.path and "logits differ" in network.path.off["shared_prefix"]


def test_another_model_s_linear_attention_is_not_packed():
    assert why_mask_is_unknown(hf.MiniMaxConfig()) == "the model has linear_attention layers"
