"""Several runs in a folder, and copies between folders: what is newest, and what `keep` deletes."""

import contextlib
import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import save_file
from samples.folders import as_released, job, rewrite_manifest, step

from stoke_like import CheckpointError, StokeWarning
from stoke_like.checkpoint import lineage
from stoke_like.checkpoint.storage import Folder
from stoke_like.cli import main

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")


@pytest.fixture
def start():
    """Makes a job, which first resumes from the path, if one is given."""
    with contextlib.ExitStack() as stack:

        def start(path=None, **options):
            s = stack.enter_context(job(**options))
            if path is not None:
                s.resume(path)
            return s

        yield start


def saved(s, folder, name=None, steps=1, **options):
    return folder / step(s, steps).save(folder, name, **options)[1]


def copy(source, target):
    shutil.copytree(source, target, dirs_exist_ok=True, copy_function=shutil.copyfile)


def left(folder):
    return set(folder.iterdir())


@pytest.mark.parametrize("from_a_base", [None, "elsewhere", "beside"])
@pytest.mark.parametrize(
    "names", [("fold1", "fold2"), ("lr1e-3", "lr1e-4"), ("a", "a"), (None,) * 2]
)
def test_keep_leaves_other_experiments(start, tmp_path, names, from_a_base):
    runs, base, kept = tmp_path / "runs", None, set()
    if from_a_base:
        base = saved(start(), runs if from_a_base == "beside" else tmp_path, "base")
    for steps, name in enumerate(names, 3):
        s = start(base)
        saved(s, runs, name, steps, keep=1)
        kept.add(saved(s, runs, name, steps, keep=1))
    assert left(runs) - {base} == kept


def test_experiments_from_one_base_of_their_own_series_stay(start, tmp_path):
    base = saved(start(), tmp_path, "seed0")
    first = saved(start(base), tmp_path, "seed1")
    assert {first, saved(start(base), tmp_path, "seed2", keep=1)} == left(tmp_path)


def test_one_stoke_that_goes_back_to_its_base_for_each_experiment(start, tmp_path):
    s = start()
    kept = {base := saved(s, tmp_path, "base")}
    for name in ("lr1e-3", "lr1e-4"):
        s.load(base)
        kept.add(saved(s, tmp_path, name, keep=1))
    assert left(tmp_path) == kept


@pytest.mark.parametrize("by_another_job", [False, True])
def test_the_experiment_of_the_job_that_saved_the_base_stays(start, tmp_path, by_another_job):
    s = start()
    kept = {base := saved(s, tmp_path, "base")}
    for name in ("fold1", "fold2", "fold3"):
        kept.add(saved(s, tmp_path, name, keep=1))
        s = start() if by_another_job else s
        s.load(base)
    assert left(tmp_path) == kept


@pytest.mark.parametrize("name", [None, "seed{}"])
def test_experiments_from_a_base_of_their_series_in_another_folder_stay(start, tmp_path, name):
    s, kept = start(), set()
    base = saved(s, tmp_path, name and name.format(0), keep=1)
    for number in (1, 2):
        s.load(base)
        kept.add(saved(s, tmp_path / "runs", name and name.format(number), keep=1))
    assert left(tmp_path / "runs") == kept


def test_a_checkpoint_loads_where_its_parent_cannot_be_listed(start, tmp_path, monkeypatch):
    checkpoint, names = saved(start(), tmp_path, extras="here"), Folder.names

    def refusing(folder):
        if folder.path == str(tmp_path):
            raise RuntimeError("a client's own error")
        return names(folder)

    monkeypatch.setattr(Folder, "names", refusing)
    assert start().load(checkpoint) == "here"


def test_one_stoke_that_loads_the_same_weights_for_each_experiment(start, tmp_path):
    save_file({"weight": torch.ones(1, 1)}, weights := tmp_path / "pretrained.safetensors")
    s, kept = start(), {weights}
    for name in ("fold1", "fold2"):
        s.load(weights)
        saved(s, tmp_path, name, keep=1)
        kept.add(saved(s, tmp_path, name, keep=1, extras=name))
    assert left(tmp_path) == kept and start().resume(tmp_path) == "fold2"


@pytest.mark.parametrize("name", ["lr1e-3", "lr1e-4"])
def test_going_back_under_another_number_is_a_new_experiment(start, tmp_path, name):
    first = start()
    early, last = saved(first, tmp_path, "lr1e-3"), saved(first, tmp_path, "lr1e-3", 9)
    saved(start(early), tmp_path, name, keep=1)
    newest = saved(start(tmp_path), tmp_path, name, keep=1)
    assert left(tmp_path) == ({newest} if name == "lr1e-3" else {newest, last})


@pytest.mark.parametrize("folder", ["", "best"])
def test_one_stoke_that_keeps_going_back_to_its_best_rotates(start, tmp_path, folder):
    s = start()
    saved(s, tmp_path, "epoch0", keep=1)
    best = saved(s, tmp_path / folder, "best", keep=1)
    for number in range(1, 4):
        s.load(best)
        last = saved(s, tmp_path, f"epoch{number}", keep=1)
        assert left(tmp_path) == {tmp_path / (folder or best), last}


@pytest.mark.parametrize("released", [0, 3])
def test_numbered_names_rotate_across_resumes(start, tmp_path, released):
    s = start()
    epochs = [as_released(saved(s, tmp_path, f"epoch{n}")) for n in range(released)]
    for n in range(released, released + 4):
        epochs.append(saved(start(tmp_path), tmp_path, f"epoch{n}", keep=2))
        assert left(tmp_path) == set(epochs[-2:])


def test_released_experiments_are_told_apart_by_their_names(start, tmp_path):
    first, second = start(), start()
    other = {as_released(saved(first, tmp_path, "fold1")) for _ in range(2)}
    for _ in range(4):
        as_released(saved(second, tmp_path, "fold2"))
    for _ in range(2):
        newest = saved(start(tmp_path), tmp_path, "fold2", keep=1)
        assert left(tmp_path) == other | {newest}


def test_rotation_outlasts_what_a_manifest_remembers(start, tmp_path, monkeypatch):
    monkeypatch.setattr(lineage, "_MOST_REMEMBERED", 3)
    monkeypatch.setattr(lineage, "_MOST_SEEN", 3)
    milestone = saved(start(), tmp_path, "first")
    all_saved = [saved(start(tmp_path), tmp_path, keep=2) for _ in range(8)]
    assert left(tmp_path) == {milestone, *all_saved[-2:]}
    record = json.loads((all_saved[-1] / "manifest.json").read_text())["lineage"]
    assert (len(record["ancestors"]), len(record["seen"])) == (4, 3)


def test_replacing_another_runs_checkpoint_warns(start, tmp_path):
    s = start()
    saved(s, tmp_path, "run")
    saved(s, tmp_path, "run", steps=0)
    with pytest.warns(StokeWarning, match="replaced another run's checkpoint"):
        saved(start(), tmp_path, "run", extras="second")
    assert s.resume(tmp_path) == "second"


@pytest.mark.parametrize("clock", ["2001", "2099"])
def test_checkpoints_that_were_copied_home_are_the_newest(start, tmp_path, capsys, clock):
    home, scratch, s = tmp_path / "home", tmp_path / "scratch", start()
    for _ in range(5):
        saved(s, home, "run", keep=2)
    s = start(home)
    for _ in range(2):
        newest = saved(s, scratch, "run", 10, keep=2)
        rewrite_manifest(newest, created=f"{clock}-01-01T00:00:00+00:00")
    copy(scratch, home)
    assert main(["checkpoint", "list", str(home), "--json"]) == 0
    assert [row["optimizer_steps"] for row in json.loads(capsys.readouterr().out)] == [25, 15, 5, 4]
    assert main(["checkpoint", "export", str(home), str(tmp_path / "out")]) == 0
    assert newest.name in capsys.readouterr().out
    s = start(home)
    assert s.optimizer_steps == 25
    assert {saved(s, home, "run", keep=2), home / newest.name} == left(home)


@pytest.mark.parametrize("to", ["home", "scratch"])
def test_a_rollback_wins_and_rotates_what_it_left_behind(start, tmp_path, to):
    home, s = tmp_path / "home", start()
    early, _ = saved(s, home, "epoch1"), saved(s, home, "epoch2", 5)
    saved(start(home), home, "epoch3", 5)
    back = saved(start(early), tmp_path / to, "epoch2", extras="gone back")
    if to != "home":
        copy(tmp_path / to, home)
    s = start()
    assert s.resume(home) == "gone back"
    assert {saved(s, home, "epoch3", keep=2), home / back.name} == left(home)


@pytest.fixture
def branches(start, tmp_path):
    """Two jobs went on from one checkpoint, and the first one's folder came home too late."""
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    saved(start(), home, "run")
    saved(start(home), scratch, "run", 20)
    saved(s := start(home), home, "run")
    copy(scratch, home)
    return home, s


@pytest.mark.parametrize("noticed_by", ["resume", "save"])
def test_in_doubt_there_is_a_warning_and_nothing_is_deleted(start, branches, noticed_by):
    (home, s), before = branches, left(branches[0])
    with pytest.warns(StokeWarning, match="in doubt") as said:
        s = start(home) if noticed_by == "resume" else s
        saved(s, home, "run", keep=1)
    assert len(said) == 1 and "step-21" in str(said[0].message)
    newest = saved(start(home), home, "run", keep=1)
    assert left(home) == before | {newest}


def test_the_command_has_the_same_doubt_and_choice(start, branches, capsys):
    home, _ = branches
    assert main(["checkpoint", "inspect", str(home), "--json"]) == 0
    out, err = capsys.readouterr()
    with pytest.warns(StokeWarning, match="in doubt"):
        assert start(home).optimizer_steps == json.loads(out)["optimizer_steps"]
    assert "in doubt" in err


@pytest.mark.parametrize(
    ("sequences", "years", "newest"),
    [((5, 1), (2020, 2021), 1), ((1, 2), (2021, 2020), 1), ((1, 1), (2021, 2020), 0)],
    ids=["copied_home", "a_slow_clock", "one_sequence"],
)
def test_released_checkpoints_whose_order_is_in_doubt(start, tmp_path, sequences, years, newest):
    s = start()
    both = [saved(s, tmp_path, "run", extras=n) for n in range(2)]
    for checkpoint, sequence, year in zip(both, sequences, years, strict=True):
        as_released(checkpoint, sequence=sequence, created=f"{year}-01-01T00:00:00+00:00")
    with pytest.warns(StokeWarning, match="in doubt"):
        assert s.resume(tmp_path) == newest
    assert {*both, saved(s, tmp_path, "run", 5, keep=1)} == left(tmp_path)


def test_a_new_run_that_is_copied_beside_released_checkpoints_is_in_doubt(start, tmp_path):
    s, home = start(), tmp_path / "home"
    for _ in range(2):
        as_released(saved(s, home), created="2020-01-01T00:00:00+00:00")
    rewrite_manifest(saved(start(), tmp_path / "scratch"), created="2020-01-01T00:00:00+00:00")
    copy(tmp_path / "scratch", home)
    with pytest.warns(StokeWarning, match="in doubt"):
        assert start(home).optimizer_steps == 1


@pytest.mark.parametrize("resumes", [False, True])
def test_a_save_under_way_survives_another_runs_keep_or_fails(
    start, tmp_path, monkeypatch, resumes
):
    write, begun, go_on = Folder.write, threading.Event(), threading.Event()

    def slow(folder, name, data):
        write(folder, name, data)
        if "fold1" in folder.path and name.endswith(".safetensors"):
            begun.set()
            assert go_on.wait(60)

    first, second = start(), start()
    whole = saved(first, tmp_path, "fold0")
    monkeypatch.setattr(Folder, "write", slow)
    under_way = saved(first, tmp_path, "fold1", keep=1, blocking=False)
    assert begun.wait(60)
    if resumes:
        # A job that finds it torn takes it for dead. It must then not arrive without its files.
        with pytest.warns(StokeWarning, match="is torn"):
            second.resume(tmp_path)
    other = saved(second, tmp_path, "fold2", keep=2)
    go_on.set()
    with pytest.raises(CheckpointError) if resumes else contextlib.nullcontext():
        first.wait_for_save()
    assert left(tmp_path) == {whole if resumes else under_way, other}


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("verbose", [True, False])
def test_deletions_are_reported_when_verbose(start, tmp_path, capsys, verbose, blocking):
    s = start(verbose=verbose)
    first = saved(s, tmp_path)
    saved(s, tmp_path, keep=1, blocking=blocking)
    s.wait_for_save()
    assert capsys.readouterr().out.count(f"Deleted {first}") == verbose


def test_resume_says_when_it_finds_only_weights(start, tmp_path):
    save_file({"weight": torch.tensor([[42.0]])}, tmp_path / "model.safetensors")
    s = start()
    s.load(tmp_path)
    with pytest.warns(StokeWarning, match="no checkpoint, but only weights") as said:
        assert s.resume(tmp_path) == {}
    assert s.model_access.weight.item() == 42 and said[0].filename == __file__
    saved(s, tmp_path, extras="a checkpoint")
    assert s.resume(tmp_path) == "a checkpoint"
