"""Weight averages in one process: their arguments, their guards and their checkpoints."""

import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch
from contract.models import Normed, Tied, partly_frozen
from safetensors.torch import load_file
from samples.saved_runs import dataset, model, same, stoke, train
from torch.optim.swa_utils import AveragedModel

from stoke_like import StokeError, StokeWarning
from stoke_like.cli import main

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")


def weights_of(s, average):
    with average.applied():
        return s.full_state_dict()


@pytest.fixture
def s():
    with stoke() as s:
        yield s


@pytest.fixture
def saved(tmp_path):
    """A checkpoint with one average, and that average's weights."""
    with stoke() as s:
        average = s.add_average(0.5)
        return Path(*train(s, 2).save(tmp_path / "run")), weights_of(s, average)


def test_a_function_gives_torchs_swa_and_is_asked_once_for_each_update(s):
    asked, swa = [], AveragedModel(s.model_access)
    average = s.add_average(lambda n: asked.append(n) or torch.tensor(n / (n + 1)))
    for _ in range(3):
        s.backward(s.model(dataset()[:2][1]).sum(), weight=0)
        assert s.step().skipped
        swa.update_parameters(train(s).model_access)
    assert asked == [0, 1, 2]
    same(weights_of(s, average), swa.module.state_dict(), 1e-6)


@pytest.mark.parametrize("decay", [-0.1, 1.5, math.nan, True, "0.9", None])
def test_a_bad_decay_is_refused_and_the_average_loses_no_update(s, decay):
    with pytest.raises((TypeError, ValueError), match="a number from 0 to 1"):
        s.add_average(decay)
    answers = [0.5, 0.5, decay]
    average = s.add_average(lambda _: answers.pop())
    with pytest.raises((TypeError, ValueError), match="must return a number from 0 to 1"):
        train(s)
    assert (s.optimizer_steps, average.updates) == (1, 0)
    with stoke() as other:
        expected = other.add_average(0.5)
        same(weights_of(train(s), average), weights_of(train(other, 2), expected))


def test_an_edit_is_noticed_after_many_blocks_elsewhere(s):
    average, before = s.add_average(0.5), s.full_state_dict()
    for _ in range(5):
        weights_of(s, average)
    with pytest.warns(StokeWarning, match="was edited inside") as caught, average.applied():
        s.model_access.head.weight.data.zero_()
    assert caught[0].filename == __file__
    same(s.full_state_dict(), before)


def test_what_needs_the_trained_weights_is_refused_inside_and_works_afterwards(s, tmp_path):
    average, x = s.add_average(0.5), dataset()[:2][1]
    train(s).save(tmp_path)
    before = s.full_state_dict()
    s.backward(s.model(x).sum())
    loss = s.model(x).sum()
    calls = [lambda: s.backward(loss), s.step, s.flush, lambda: s.add_average(0.9)]
    with average.applied():
        for call in [*calls, lambda: s.save(tmp_path), lambda: s.resume(tmp_path)]:
            with pytest.raises(StokeError, match="Move it after that block"):
                call()
        assert not s.model(x).requires_grad
        with pytest.raises(StokeError, match="Detach the input"):
            s.model(x.clone().requires_grad_())
    same(s.full_state_dict(), before)
    assert len(list(tmp_path.iterdir())) == 1 and s.step() and average.updates == 2


def test_blocks_nest_and_closing_inside_one_leaves_the_trained_weights(s):
    start = s.full_state_dict()
    old, new = s.add_average(1), s.add_average(0)
    trained = train(s).full_state_dict()
    with torch.inference_mode(), old.applied():
        same(weights_of(s, new), trained)
        same(weights_of(s, old), start)
        same(s.full_state_dict(), start)
        s.close()
    same(s.model_access.state_dict(), trained)
    with pytest.raises(StokeError, match="closed"), old.applied():
        pass


def test_sigterm_during_an_evaluation_of_the_average_saves_the_trained_weights(tmp_path):
    with stoke() as s, stoke() as other:
        average = s.add_average(1)
        s.save_on_sigterm(tmp_path / "s")
        other.save_on_sigterm(tmp_path / "other")
        os.kill(os.getpid(), signal.SIGTERM)
        with pytest.raises(SystemExit):
            for _ in s.DataLoader(dataset()):
                train(other)
                trained = train(s).full_state_dict()
                with average.applied():
                    list(s.DataLoader(dataset()))
    with stoke() as s:
        s.resume(tmp_path / "s")
        same(s.full_state_dict(), trained)


def test_only_a_run_with_an_average_needs_format_2(s, saved, tmp_path):
    plain = Path(*s.save(tmp_path / "plain"))
    manifests = [json.loads((path / "manifest.json").read_text()) for path in (plain, saved[0])]
    assert [manifest["format_version"] for manifest in manifests] == [1, 2]


def test_an_average_that_the_script_lacks_is_kept_until_the_first_update(s, saved, tmp_path):
    s.resume(saved[0])
    s.save(tmp_path / "copy")
    with pytest.warns(StokeWarning, match="has 1 weight average.* has added 0"):
        train(s)
    assert s.add_average(0.5).updates == 0
    with stoke() as again:
        again.resume(tmp_path / "copy")
        same(weights_of(again, again.add_average(0.5)), saved[1])


@pytest.mark.parametrize("added_first", [True, False])
def test_an_average_that_the_checkpoint_lacks_starts_from_the_loaded_weights(saved, added_first):
    with stoke(model(seed=1)) as s, pytest.warns(StokeWarning, match="No weight average 1 was"):
        averages = [s.add_average(0.5) for _ in range(2 * added_first)]
        s.resume(saved[0])
        averages = averages or [s.add_average(0.5) for _ in range(2)]
        assert [average.updates for average in averages] == [2, 0]
        same(weights_of(s, averages[0]), saved[1])
        same(weights_of(s, averages[1]), s.full_state_dict())


def test_plain_weights_start_an_average_anew(s, tmp_path):
    torch.save(weights := model(seed=1).state_dict(), tmp_path / "weights.pt")
    average = s.add_average(0.5)
    s.load(tmp_path / "weights.pt")
    same(weights_of(s, average), weights)
    with pytest.warns(StokeWarning, match="starts anew"):
        train(s).load(tmp_path / "weights.pt")
    same(weights_of(s, average), weights)
    assert average.updates == 0


@pytest.mark.filterwarnings("ignore:.*optimizer")
def test_parameters_that_are_frozen_in_one_of_the_two_runs(saved, tmp_path):
    with stoke(model(partly_frozen)) as s:
        s.resume(saved[0])
        same(weights_of(s, s.add_average(0.5)), saved[1])
    with stoke(model(partly_frozen)) as s:
        average = s.add_average(0.5)
        train(s).save(tmp_path / "frozen")
        expected = weights_of(s, average)
    with stoke(model(seed=1)) as s:
        with pytest.warns(StokeWarning, match="starts anew for embed.weight"):
            s.resume(tmp_path / "frozen")
        same(weights_of(s, s.add_average(0.5)), expected)


@pytest.mark.parametrize("build", [Normed, Tied, partly_frozen])
def test_export_and_inspect(build, tmp_path, capsys):
    with stoke(model(build)) as s:
        averages = [s.add_average(decay) for decay in (0.9, 0.5)]
        train(s, 2).save(tmp_path / "run", blocking=False)
        expected = [weights_of(s, average) for average in averages]
    export = ["checkpoint", "export", str(tmp_path / "run"), str(tmp_path), "--force", "--average"]
    for words, weights in zip([[], ["1"]], expected, strict=True):
        assert main([*export, *words]) == 0
        same(load_file(tmp_path / "model.safetensors"), weights)
    assert main([*export, "2"]) == 1 and "no average 2" in capsys.readouterr().err
    assert main(["checkpoint", "inspect", str(tmp_path / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["averages"] == [{"updates": 2}] * 2
