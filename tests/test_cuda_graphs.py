"""All around a CUDA graph: padding, choosing a recording, its check. Here a replay runs the recorded Python again."""

import numpy as np
import pytest
import torch

from loratrain import InputError, RunError, data, tuning
from loratrain.layers import Attention, Mixer
from loratrain.plugins.cuda_graphs import _replay
from loratrain.plugins.cuda_graphs._padding import Capacity, PaddedPass

from helpers import assert_close, curve, gradients, our_model, random_examples, result, save_adapter, train_here

pytestmark = pytest.mark.usefixtures("flash_on_a_cpu")


@pytest.fixture(autouse=True)
def replay_in_python(monkeypatch):
    monkeypatch.setattr(_replay, "record", lambda work, pool: torch.enable_grad()(work))


def replayed(folder, adapter, log=pytest.fail):
    model = our_model(folder, adapter, attention="flash")
    model.through_blocks = _replay.Replayer(model, 1000, log)
    return model


def packed(lengths, prefix=0):
    return data.pack(random_examples(lengths, prefix, seed=sum(lengths)), share_prefix=True)


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi4"])
def test_passes_that_share_a_recording_have_the_references_gradients(models, tmp_path, name):
    adapter = save_adapter(models(name), tmp_path)
    model, reference = replayed(models(name), adapter), our_model(models(name), adapter, fast=False, attention="eager")
    batches = [packed([140, 30, 9], 12), packed([20, 100, 4, 20], 9), packed([150, 50]), packed([7, 60, 80])]
    for batch in [*batches, batches[0]]:
        assert_close(gradients(model, batch), gradients(reference, batch))  # and they add up over passes
    assert (len(model.through_blocks.recordings), model.through_blocks.replayed_passes) == (2, 5)


def test_a_capacity_suits_the_pass_that_it_was_made_for():
    chance = np.random.default_rng(0)
    for _ in range(500):
        lengths = chance.integers(1, 2 ** chance.integers(1, 13), size=chance.integers(1, 40)).tolist()
        opening = int(chance.integers(1, 1 + min(lengths)))
        for documents in (data.Documents.of(lengths, lengths), data.Documents.after_prefix(opening, lengths)):
            assert Capacity.around(documents).suits(documents)


def test_a_second_forward_before_backward_goes_the_usual_way(llama, tmp_path):
    def found(model):
        (model(packed([30, 9])).sum() + 2 * model(packed([12, 40])).sum()).backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}

    adapter = save_adapter(llama, tmp_path)
    model = replayed(llama, adapter)
    assert_close(found(model), found(our_model(llama, adapter)))
    assert model.through_blocks.replayed_passes == 1

    model(packed([30, 9]))  # one whose output is thrown away holds up no other
    loss = model(packed([30, 9])).sum()
    assert model.through_blocks.replayed_passes == 3
    loss.backward(retain_graph=True)
    with pytest.raises(RunError, match="only once"):
        loss.backward()


def test_a_recording_that_disagrees_or_whose_weights_moved_is_given_up(llama, tmp_path, monkeypatch):
    adapter, batch, said = save_adapter(llama, tmp_path), packed([30, 9]), []
    expected = gradients(our_model(llama, adapter), batch)
    model = replayed(llama, adapter, log=said.append)
    model(batch)
    weight = next(model.blocks.parameters())
    weight.data = weight.data.clone()
    model(batch)
    assert "a weight has moved" in said.pop()

    def without_positions(self, x, batch, fill=PaddedPass.fill):
        fill(self, x, batch)
        self.batch.positions.zero_()

    monkeypatch.setattr(PaddedPass, "fill", without_positions)
    model = replayed(llama, adapter, log=said.append)
    assert_close(gradients(model, batch), expected)
    model(batch)
    assert len(said) == 1
    assert "a CUDA graph failed its check: its output is off" in said[0]


def test_a_layer_that_goes_by_the_hosts_lengths_is_not_replayed(models, tmp_path):
    """The first pass has one row, and its capacity is that of one document."""
    adapter, said = save_adapter(models("lfm2"), tmp_path), []
    model, reference = (our_model(models("lfm2"), adapter, fast=False, attention=kind) for kind in ("flash", "eager"))
    model.through_blocks = _replay.Replayer(model, 1000, said.append)
    for batch in (packed([200]), packed([120, 80])):
        assert_close(gradients(model, batch), gradients(reference, batch))
    assert len(said) == 1


def test_a_run_is_replayed_on_the_same_curve_or_told_what_it_lacks(tiny, monkeypatch):
    flags = [*tiny, "--fresh", "--batch-size", 4]
    expected = curve(train_here(*flags), "grad_norm")
    flags += ["--plugins", "cuda_graphs"]
    with pytest.raises(InputError, match="needs flash attention"):
        train_here(*flags)
    monkeypatch.setattr(tuning.Tuner, "attention", lambda self, deterministic: "flash")
    with pytest.raises(InputError, match=r"needs --lora\.dropout 0"):
        train_here(*flags, "--lora.dropout", 0.1)
    with pytest.raises(InputError, match="needs --tile-tokens 0"):
        train_here(*flags, "--tile-tokens", 8)
    monkeypatch.setattr(Attention, "can_be_replayed", Mixer.can_be_replayed)  # like a plugin's, which doesn't say
    run = train_here(*flags)
    assert result(run)["cuda_graphs"]["replayed_passes"] == 3
    np.testing.assert_allclose(curve(run, "grad_norm"), expected, rtol=1e-4)
