"""The recipes and the manual's metric run as they stand, and `verify` knows what they use."""

import re

import pytest
import torch
from harness.commands import ROOT
from harness.ranks import forked, run_script
from samples.saved_runs import dataset, model, same, stoke, train

from stoke_like import StokeWarning
from stoke_like.cli import main


def programs(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text())


TEACHER, CLIP = programs("recipes.md")


def written(text, folder):
    (folder / "train.py").write_text(text)
    return folder / "train.py"


def test_the_recipes_give_on_two_ranks_what_one_process_gives(tmp_path, capsys):
    def figures(output):
        return [float(x) for x in re.findall(r"(?:teacher|contrastive loss): (\S+)", output)]

    exec(TEACHER + CLIP.replace("None, 16)", "None, 32)"), {})
    expected = figures(capsys.readouterr().out)
    done = run_script(written(TEACHER + CLIP, tmp_path), 2, backend="fsdp2", cwd=tmp_path)
    assert figures(done.out) == pytest.approx(expected, abs=2e-4) and len(expected) == 2
    assert expected[1] < 0.1 and "Warning" not in done.err


def on_three_ranks(folder):
    """The manual's metric over a dataset that ends in fillers, and an average in three shards."""
    import torchmetrics

    (snippet,) = [text for text in programs("data.md") if "torchmetrics" in text]
    _, x, y = dataset()[:]
    with stoke(backend="fsdp2") as s:
        names = {"s": s, "validation": torch.utils.data.TensorDataset(x, y.argmax(1))}
        exec(snippet, names := names | {"torch": torch, "torchmetrics": torchmetrics})
        accuracy = names["accuracy"]
        with accuracy.sync_context(should_sync=accuracy.sync_on_compute):
            counts = int(accuracy.tp), int(accuracy.tp + accuracy.fn)
        s.add_average(0.5)
        train(s, 2).save(folder)
    return counts


def test_a_metric_counts_each_sample_once_and_an_average_resumes_on_fewer_ranks(tmp_path):
    _, x, y = dataset()[:]
    right = int((model()(x).argmax(1) == y.argmax(1)).sum())
    with forked(3, imports=["torchmetrics"]) as ranks:
        assert [tuple(c) for c in ranks.call(on_three_ranks, tmp_path)] == [(right, len(x))] * 3
    with stoke() as unbroken, stoke(model(seed=1)) as resumed:
        averages = [s.add_average(0.5) for s in (unbroken, resumed)]
        with pytest.warns(StokeWarning, match="world size was 3"):
            resumed.resume(tmp_path)
        train(unbroken, 3), train(resumed)
        with averages[0].applied(), averages[1].applied():
            same(resumed.full_state_dict(), unbroken.full_state_dict(), 1e-5)


def verify(text, folder, capsys, backends):
    status = main(["verify", "--backends", backends, "--steps", "3", str(written(text, folder))])
    return status, " ".join(capsys.readouterr().out.split())


@pytest.mark.exhaustive
def test_verify_passes_a_teacher_and_names_a_wrong_average(tmp_path, capsys):
    unused = 's.add_average(0.8 if s.backend == "ddp" else 0.9)\nloader ='
    text = TEACHER.replace("loader =", unused)
    status, output = verify(text, tmp_path, capsys, "ddp,fsdp2,fairscale-oss")
    assert status == 1 and output.endswith("Failed: ddp."), output
    assert "ddp differs: first at update 1, in average 1 of 0.weight" in output


@pytest.mark.exhaustive
def test_verify_joins_the_batches_of_a_contrastive_loss(tmp_path, capsys):
    text = CLIP.replace("shuffle=True", "shuffle=True, batch_size=5")
    status, output = verify(text, tmp_path, capsys, "fsdp2")
    assert status == 0 and "2 ranks as larger micro-batches" in output, output


@pytest.mark.exhaustive
def test_verify_holds_a_contrastive_loss_with_batch_norm_to_another_backend(tmp_path, capsys):
    text = CLIP.replace("nn.Linear(16, 8),", "nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 8)),")
    status, output = verify(text, tmp_path, capsys, "ddp,fsdp2")
    assert status == 0 and "samples that all ranks have gathered" in output, output
