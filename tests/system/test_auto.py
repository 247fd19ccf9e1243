"""`backend="auto"` on two real ranks: they choose alike, and train as plain torch does."""

import contextlib
import os
import re
import sys
from unittest import mock

import pytest
import torch
from harness.commands import run_ranks
from harness.ranks import forked, on_ranks
from samples import language_models
from samples.choosing import (
    assert_like_plain_torch,
    choice,
    estimated,
    loader,
    network,
    peak_of,
    samples,
    stoke,
    train,
)
from torch import nn

import stoke_like
from stoke_like import DDPConfig, FairscaleSDDPConfig, FSDP2Config, Stoke, StokeError
from stoke_like.validation import machine

#: A model whose state is far larger than its activations, on two micro-batches in a window.
HEAVY = {"length": 2, "batch_size_per_device": 2}


def heavy():
    return network(hidden=2048)


def hold_the_group():
    sys.held = Stoke(nn.Linear(1, 1), None, None, 1, verbose=False)


@pytest.fixture(scope="module")
def ranks():
    with forked(2, set_up=hold_the_group) as ranks:
        yield ranks


def rank():
    return int(os.environ["RANK"])


def only_torch(on_this_rank=True):
    """As if no library were installed."""
    hidden = mock.patch.object(machine, "_find", lambda library: None)
    return hidden if on_this_rank else contextlib.nullcontext()


def plain_peak():
    return peak_of(model=heavy(), backend="ddp", **HEAVY)


@on_ranks
def test_with_room_a_small_model_gets_ddp():
    with stoke() as s:
        # The reasons say "it" for a backend's name, which must not happen inside "horovodrun".
        assert choice(s) == ("ddp", False, 4) and "itrun" not in str(s.status)
        train(s, loader(s))
        assert_like_plain_torch(s, network())


@on_ranks
def test_the_smallest_memory_counts_and_a_library_must_be_on_every_rank():
    limit = 0.8 * plain_peak()
    with only_torch(rank() == 1):
        s = stoke(heavy(), memory=[None, limit][rank()], **HEAVY)
    with s:
        assert s.backend == "fsdp2" and estimated(s) < limit
        assert s.gather([str(s.status)]) == [str(s.status)] * 2
        assert re.search(r"fairscale-oss, .*: it needs the package fairscale", str(s.status))
        train(s, loader(s, 2))
        assert_like_plain_torch(s, heavy(), 2)


@on_ranks
def test_keep_follows_the_memory_unless_it_is_given():
    def keep(**arguments):
        flag = mock.patch.dict(os.environ, STOKE_BACKEND="fsdp2")
        with flag, stoke(heavy(), **HEAVY, **arguments) as s:
            return s.status.fsdp2_config.keep, estimated(s)

    given = FSDP2Config(keep="nothing")
    kept, least = keep(configs=[given])
    assert kept == "nothing" and keep(memory=1.12 * least)[0] == "nothing"
    unset = FSDP2Config(wrap="Block")
    assert keep(configs=[unset])[0] == "gradients" and unset.keep == "nothing"


@on_ranks
def test_the_largest_example_counts():
    named = {"backend": "ddp", "memory": 1.2 * peak_of(backend="ddp", batch_size_per_device=4)}
    with stoke(example_batch=(samples(1, [64, 128][rank()])[0],), **named) as s:
        assert s.batch_size == 2


@on_ranks
def test_all_ranks_raise_alike():
    def error(**arguments):
        with pytest.raises(StokeError) as caught, only_torch():
            stoke(**arguments)
        first, second = sys.held.gather([str(caught.value)])
        assert first == second
        return first

    x = samples(2)[0]
    assert "rejects example_batch" in error(example_batch=[(x,), (x, x)][rank()])
    assert "needs example_batch" in error(example_batch=[(x,), None][rank()])
    assert "started differently" in error(backend=["auto", "ddp"][rank()])
    limit = [None, 0.45 * plain_peak()][rank()]
    text = error(model=heavy(), memory=limit, global_batch_size=64, **HEAVY)
    assert re.search(r"No set-up fits .* too much.* with (4|8|16) ranks", text)


@on_ranks
def test_a_backend_that_would_refuse_or_change_the_result_is_passed_over():
    class Normalized(torch.optim.SGD):
        def step(self):
            parameters = self.param_groups[0]["params"]
            torch.nn.utils.clip_grad_norm_(parameters, 1e-3)
            super().step()

    limit = {"memory": 0.8 * plain_peak(), **HEAVY}
    with only_torch(), pytest.raises(StokeError, match="fsdp2: Normalized combines statistics"):
        stoke(heavy(), {"optimizer": Normalized}, **limit | {"memory": 0.4 * plain_peak()})
    model = heavy()
    model.sparse = nn.Embedding(4, 4, sparse=True)
    model.forward = lambda x: x
    with only_torch(), pytest.raises(StokeError, match="fsdp2: 'sparse' has sparse gradients"):
        stoke(model, example_batch=None, **limit)
    (model := nn.Identity()).experts = nn.ModuleList(heavy())
    with only_torch(), pytest.raises(StokeError, match="fsdp2: 'experts' runs other layers"):
        stoke(model, example_batch=None, **limit | {"memory": 0.4 * plain_peak()})
    # A backend that is named is not passed over on a suspicion.
    stoke(model, example_batch=None, backend="fsdp2", memory="1TB", **HEAVY).close()
    configs = [DDPConfig(convert_to_sync_batch_norm=True), FairscaleSDDPConfig(reduce_fp16=True)]
    with stoke(heavy(), configs=configs, **limit) as s:
        assert s.status.sync_batch_norm and s.backend != "fairscale-sddp"
        assert re.search(r"deepspeed-zero1, .*another batch norm than ddp", str(s.status))


@on_ranks
def test_a_run_resumes_under_another_choice(tmp_path):
    with stoke(heavy(), length=2) as s:
        first = choice(s)
        train(s, batches := loader(s, 2), updates=1)
        s.save(tmp_path)
    with only_torch():
        s = stoke(heavy(), memory=0.8 * plain_peak(), **HEAVY)
    with s:
        assert s.backend != first[0] and s.batch_size != first[2]
        batches = loader(s, 2)
        s.resume(tmp_path)
        train(s, batches)
        assert_like_plain_torch(s, heavy(), 2)


@pytest.mark.exhaustive
@on_ranks
@pytest.mark.parametrize("cut", [{}, {"tensor_parallel": 2}, {"context_parallel": 2}], ids=str)
def test_a_pretrained_model_with_or_without_a_cut(tmp_path, cut):
    torch.manual_seed(0)
    plain = language_models.causal()
    with sys.held.main_first():
        rank() or plain.save_pretrained(tmp_path)
    tokens = torch.randint(10, (8, 8), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": tokens, "labels": tokens}
    sgd = {"optimizer": torch.optim.SGD, "optimizer_kwargs": {"lr": 0.1}}
    with stoke(
        stoke_like.from_pretrained(type(plain), tmp_path), sgd, example_batch=batch, **cut
    ) as s:
        assert "formula" not in str(s.status) and s.grad_accum == 1
        own = tokens.chunk(s.data_world_size)[s.data_rank]
        s.backward(s.model(input_ids=own, labels=own).loss)
        s.step()
        weights = s.broadcast(s.full_state_dict())
    plain(**batch).loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(weights, dict(plain.state_dict()), atol=1e-5, rtol=0)


def test_the_launchers_flag(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import stoke_like, torch\nstoke_like.Stoke(torch.nn.Linear(2, 2), None, None, 1)"
    )
    done = run_ranks(script, 2, flags=["--backend", "auto"])
    assert 'TO FIX THE CHOICE, PASS: backend="' in done.stdout
