"""A row that is split over ranks gives one rank's outputs and gradients. Here a rank is a thread, over real gloo.

test_context_parallel_runs.py has whole runs.
"""

import copy
import dataclasses
import datetime
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from loratrain import InputError, data
from loratrain.arguments import parse
from loratrain.batch import Documents
from loratrain.fused import sdpa
from loratrain.layers import Attention, Setup, zigzag
from loratrain.layers.exchange import Exchange
from loratrain.layers.zigzag import Zigzag
from loratrain.model import Decoder
from loratrain.plugins import _context_parallel

import helpers
import tiny_models
from helpers import CPU, assert_close, example, gradients, our_model, random_examples, train_here, words
from objectives import REWARD

PACKED = data.pack(random_examples([151, 3, 66, 2, 37]))  # 150 tokens are past LongRoPE's switch and each window
SHARED = data.pack(random_examples([41, 4, 9], prefix=30), share_prefix=True)
SHORT = np.random.default_rng(0).integers(2, 40, size=500).tolist()
HYBRIDS = ("lfm2", "qwen3_5")
SPLITTABLE = [name for name in helpers.MODELS | tiny_models.MODELS if not name.startswith(HYBRIDS)]
# Windows, learned positions, LongRoPE, queries scaled by position, sinks and experts, borrowed keys.
DISTINCT = ["gemma3", "gpt2", "phi4", "mistral3", "gpt_oss", "gemma4-everything"]


def on_ranks(ranks, work):
    """What work(group) returns on each rank."""
    store = dist.HashStore()

    def as_rank(rank):
        group = dist.ProcessGroup(store, rank, ranks)
        gloo = dist.ProcessGroupGloo(store, rank, ranks, datetime.timedelta(seconds=60))
        group._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
        return work(group)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(as_rank, range(ranks)))


def split_gradients(model, batch, ranks):
    """As helpers.gradients, summed over the ranks as a backend would."""
    copies = [copy.deepcopy(model) for _ in range(ranks)]

    def one_pass(group):
        own, split = copies[group.rank()], zigzag.split(group, batch, CPU)
        scores = own.train()(split)
        ((scores * torch.linspace(0.5, 1.5, len(scores))).sum() * split.weight).backward()
        return scores.detach(), {name: weight.grad for name, weight in own.named_parameters() if weight.requires_grad}

    scores, grads = zip(*on_ranks(ranks, one_pass), strict=True)
    assert all(torch.equal(of_rank, scores[0]) for of_rank in scores)
    return {"scores": scores[0]} | {name: sum(of_rank[name] for of_rank in grads) for name in grads[0]}


@pytest.fixture(scope="module")
def adapted(models):
    @functools.cache
    def loaded(name):
        model = our_model(models(name))
        for key, weight in model.named_parameters():  # the norms' scales, and the sinks
            weight.requires_grad_(weight.ndim == 1 and not key.endswith("bias"))
        return model

    def make(name="llama", attention="tiled", checkpointed=0, tile_tokens=0, dtype=torch.float32):
        model = copy.deepcopy(loaded(name))
        model.configure(dtype=dtype, fast=True, attention=attention, checkpoint_layers=checkpointed)
        model.configure_long_rows(tile_tokens=tile_tokens, offloaded_layers=checkpointed)
        return model

    return make


# --- The same numbers ---


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in DISTINCT else [pytest.mark.soak]) for name in SPLITTABLE]
)
def test_each_family_has_one_ranks_gradients(adapted, name):
    """On 3 ranks, which is more than there are key heads, and divides nothing."""
    assert _context_parallel.obstacle(parse([]), adapted(name).shape) is None
    assert_close(split_gradients(adapted(name), PACKED, 3), gradients(adapted(name, "eager"), PACKED))


@pytest.mark.parametrize("attention", ["tiled", "flash", "sdpa", "eager"])
@pytest.mark.parametrize(("checkpointed", "tile_tokens"), [(0, 0), (9, 0), (1, 16)])
def test_with_each_attention_and_a_shared_prefix_checkpoints_and_tiles(
    adapted, flash_on_a_cpu, attention, checkpointed, tile_tokens
):
    model = adapted("gpt_oss", attention, checkpointed, tile_tokens)
    assert_close(split_gradients(model, SHARED, 2), gradients(adapted("gpt_oss", "eager"), SHARED))


@pytest.mark.parametrize("checkpointed", [0, 9])
def test_ranks_may_differ_in_kernel_and_in_tiling(adapted, monkeypatch, checkpointed):
    """Rank 0 alone has a chunk that sdpa takes in blocks, and more tokens than a tile."""
    monkeypatch.setattr(sdpa, "WIDEST_MASK", 35)
    batch = data.pack([example(range(42))])
    assert_close(split_gradients(adapted("llama", "sdpa", checkpointed, 20), batch, 2), gradients(adapted(), batch))


@pytest.mark.parametrize("checkpointed", [0, 9])
@pytest.mark.parametrize("row", [example([5, 6, 7]), example(range(30), 29)], ids=["no-token", "no-scored-position"])
def test_a_rank_with_nothing_to_do_takes_part_and_has_every_gradient(adapted, row, checkpointed):
    batch = data.pack([row])
    assert_close(split_gradients(adapted(checkpointed=checkpointed), batch, 4), gradients(adapted(), batch))


@pytest.mark.parametrize("trained", ["blocks.0.attention.q", "blocks.0.attention.v", "blocks.1.mlp"])
def test_keys_and_values_may_need_no_gradient(adapted, trained):
    def training_only():
        model = adapted()
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.startswith(trained))
        model.configure(dtype=torch.float32, fast=False, attention="tiled", checkpoint_layers=1)
        return model

    assert_close(split_gradients(training_only(), SHARED, 2), gradients(training_only(), SHARED))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rows_are_exchanged_and_their_gradients_summed(dtype):
    holders, wanted = np.array([0, 1, 1, 0]), [np.array([0, 1, 0, 3]), np.array([0, 2])]

    def exchanged(group):
        own = torch.tensor(np.flatnonzero(holders == group.rank()), dtype=dtype, requires_grad=True)
        gathered = Exchange(group, holders, wanted, torch.from_numpy)(own)
        gathered.sum().backward()
        return gathered.tolist(), own.grad.tolist()

    assert on_ranks(2, exchanged) == [([0, 1, 0, 3], [3, 1]), ([0, 2], [1, 1])]


@torch.no_grad()
def test_every_rank_gets_the_logits_of_a_batch_as_a_task_has_changed_it(adapted):
    model = adapted().eval()
    changes = {"tokens": SHARED.tokens.flip(0), "temperature": 2.0}
    expected = model(dataclasses.replace(SHARED, **changes), logits=True)
    one_document = Documents.of([len(SHARED.tokens)], [len(SHARED.tokens)])

    def logits(group):
        split = zigzag.split(group, SHARED, CPU)
        for layout in ({"scored": split.scored - 1}, {"documents": one_document}):
            with pytest.raises(InputError, match="replaced the documents or the scored positions"):
                model(dataclasses.replace(split, **layout))
        return model(dataclasses.replace(split, **changes), logits=True).detach()

    for of_rank in on_ranks(2, logits):
        torch.testing.assert_close(of_rank, expected, atol=1e-4, rtol=1e-4)


def test_a_task_may_copy_what_autograd_saves(adapted):
    """As torch's save_on_cpu does on a card."""

    def copied(x):
        assert x.untyped_storage().nbytes() or not x.numel(), "reading it would crash"
        return x.clone()

    class Copying(Decoder):
        def forward(self, *arguments):
            with torch.autograd.graph.saved_tensors_hooks(copied, lambda x: x):
                return super().forward(*arguments)

    model = adapted()
    model.__class__ = Copying
    assert_close(split_gradients(model, SHARED, 2), gradients(adapted(), SHARED))


# --- What a rank holds and does ---


@pytest.mark.parametrize("attention", ["tiled", "flash", "sdpa"])
def test_no_layer_keeps_what_it_has_gathered(adapted, flash_on_a_cpu, attention):
    batch = data.pack([example(range(257))])

    def kept(model, batch):
        """Read after forward, since a storage may be emptied once it is saved."""
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage()), lambda x: x):
            model.train()(batch)
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        return sum({held.data_ptr(): held.nbytes() for held in saved if held.data_ptr() not in weights}.values())

    model = adapted(attention=attention)
    assert max(on_ranks(4, lambda group: kept(model, zigzag.split(group, batch, CPU)))) <= 0.255 * kept(model, batch)


def pairs(documents, window):
    """Of a query and a key that it sees."""
    seen = (
        np.arange(keys - queries, keys) + 1
        for queries, keys in zip(documents.lengths, documents.key_lengths, strict=True)
    )
    return sum(int(np.minimum(counts, window or counts).sum()) for counts in seen)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize(
    ("lengths", "prefix", "window"),
    [([4099], 0, 0), ([3001, 17, 990, 2], 0, 0), ([9001], 0, 16), ([701, 330], 2000, 0), (SHORT, 0, 0)],
)
def test_the_work_is_balanced(ranks, lengths, prefix, window):
    whole = data.pack(random_examples(lengths, prefix), share_prefix=True).documents
    shares = [Zigzag(whole, ranks).documents(rank, window) for rank in range(ranks)]
    tokens = [sum(share.lengths) for share in shares]
    work = [pairs(share, window) for share in shares]
    assert (sum(tokens), sum(work)) == (sum(whole.lengths), pairs(whole, window))
    assert max(tokens) - min(tokens) <= 1
    assert max(work) <= (1.03 if lengths is SHORT else 1.005) * np.mean(work)  # those have few tokens a chunk


def test_with_a_window_a_rank_gets_only_the_keys_in_reach():
    split = Zigzag(data.pack([example(range(801))]).documents, 4)  # chunks of 100
    assert split.needed(1, window=10).tolist() == [*range(91, 200), *range(591, 700)]
    assert split.needed(1, window=0).tolist() == [*range(200), *range(700)]


@pytest.mark.parametrize("attention", ["tiled", "flash"])
@pytest.mark.parametrize("window", [0, 100])
def test_the_plan_counts_the_keys_that_a_rank_gathers(attention, window):
    layer = Attention(width=64, heads=4, kv_heads=4, head_size=16, rope=None, window=window)
    gathered = max(len(Zigzag(Documents.of([8000], [8000]), 8).needed(rank, window)) for rank in range(8))

    def working(ranks):
        memory = layer.memory(Setup(4, 8, False, True, attention, (), 8000, context_parallel=ranks))
        return 1000 * (memory.working + memory.working_per_key)  # on a rank with 1,000 tokens

    key_bytes = 4 * 64 * 4  # k and v, and their gradients
    assert (gathered - 1000) * key_bytes <= working(8) - working(1) <= 1.5 * gathered * key_bytes


def test_a_group_gets_the_same_passes_of_micro_tokens_for_each_rank():
    examples = random_examples([30] * 13)
    steps = [
        data.Loader(rank, 4, CPU, 40, False, lambda tokens, _: tokens, context_parallel=2).step(examples)
        for rank in range(4)
    ]
    rows = [[[id(row) for row in batch.examples] for batch in step.passes if batch.weight] for step in steps]
    assert rows[0] == rows[1] != rows[2] == rows[3]
    assert sorted(itertools.chain(*rows[0], *rows[2])) == sorted(map(id, examples))
    assert max(len(batch.tokens) for step in steps for batch in step.passes) == 58


# --- Refusals ---


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("lfm2", "", r"of lfm2: its layer 0 \(GatedConvolution\)"),
        ("qwen3_5", "", r"of qwen3_5: its layer 0 \(GatedDelta\)"),
        ("llama", "--backend deepspeed", "under --backend deepspeed. Use --backend ddp or fsdp"),
        ("llama", "--task grpo --grpo.reward reward.py", "for --task grpo"),
        ("llama", "--task ppo --ppo.reward reward.py", "for --task ppo"),
        ("llama", "--plugins transformers", "with the transformers plugin"),
        ("llama", "--plugins cuda_graphs", "with the cuda_graphs plugin"),
        ("llama", "", "--context-parallel 2 must divide the number of ranks, 1"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name_before_the_data_is_read(models, model, flags, message):
    Path("reward.py").write_text(REWARD)
    with pytest.raises(InputError, match=message):
        train_here("--model.name", models(model), "--data.path", "missing.jsonl", "context_parallel=2", *flags.split())


def test_so_is_a_model_that_a_plugin_has_changed(adapted):
    class OwnKernel(Attention):
        def kernel(self, context):
            raise NotImplementedError

    config, model = parse(words(["--context-parallel", 2])), adapted()
    _context_parallel.check_model(config, model)
    model.blocks[1].attention.__class__ = OwnKernel
    with pytest.raises(InputError, match=r"its layer 1 \(OwnKernel\)"):
        _context_parallel.check_model(config, model)
    model.forward = print
    with pytest.raises(InputError, match="whose forward a plugin has replaced"):
        _context_parallel.check_model(config, model)
