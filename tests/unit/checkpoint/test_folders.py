"""A folder of checkpoints: damage, torn saves, `keep`, and what is refused."""

import json
import pathlib
import shutil

import pytest
from samples.saved_runs import flip, model, same, stoke, train

from stoke_like import CheckpointError, StokeWarning
from stoke_like.checkpoint.storage import Folder

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "flipped": flip,
    "flipped_at_the_start": lambda path: flip(path, 0),
    "flipped_at_the_end": lambda path: flip(path, -1),
    "missing": pathlib.Path.unlink,
}


@pytest.fixture
def s():
    with train(stoke()) as s:
        yield s


def saved(s, folder, name=None, **options):
    return folder / train(s).save(folder, name, **options)[1]


def torn(s, folder, name=None):
    """A save that ends just before its manifest arrives."""

    def end(*args):
        raise OSError("The host is gone")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="is gone"):
        patch.setattr(Folder, "replace", end)
        s.save(folder, name)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["manifest.json", "*.state.json", "*.rank0.json", "*.safetensors"])
def test_damage_is_named_by_file_and_changes_nothing(s, tmp_path, kind, damage):
    saved(s, tmp_path, extras="older")
    older, newest = s.full_state_dict(), saved(s, tmp_path)
    (file,) = newest.glob(kind)
    DAMAGE[damage](file)
    before = train(s).full_state_dict()
    with pytest.raises(CheckpointError, match=str(file)):
        s.load(tmp_path, newest.name)
    same(s.full_state_dict(), before)
    with pytest.warns(StokeWarning, match=f"Passed over: .*{file}"):
        assert s.resume(tmp_path) == "older"
    same(s.full_state_dict(), older)


def test_every_byte_of_the_manifest_is_guarded(s, tmp_path):
    file = saved(s, tmp_path) / "manifest.json"
    for position in range(file.stat().st_size):
        flip(file, position)
        with pytest.raises(CheckpointError, match="manifest.json"):
            s.load(file.parent)
        flip(file, position)


@pytest.mark.parametrize("kind", ["manifest.json", "*.safetensors"])
def test_resume_never_starts_afresh_beside_damaged_checkpoints(s, tmp_path, kind):
    for _ in range(2):
        next((newest := saved(s, tmp_path)).glob(kind)).unlink()
    torn(s, tmp_path)
    with pytest.raises(CheckpointError, match="Every checkpoint .* is damaged"):
        s.resume(tmp_path)
    with pytest.raises(CheckpointError, match="is missing"):
        s.resume(newest)


def test_a_torn_save_does_not_hide_the_damaged_one_under_it(s, tmp_path):
    (saved(s, tmp_path, "same") / "manifest.json").unlink()
    torn(s, tmp_path, "same")
    with pytest.raises(CheckpointError, match="manifest.json is missing"):
        s.resume(tmp_path)


def test_torn_saves_are_passed_over_and_cleared_away(s, tmp_path):
    torn(s, tmp_path)
    (folder,) = tmp_path.iterdir()
    with pytest.warns(StokeWarning, match="is torn"):
        assert s.resume(tmp_path) is None
    with pytest.raises(CheckpointError, match="is torn"):
        s.load(tmp_path, folder.name)
    saved(s, tmp_path, extras="whole")
    with pytest.warns(StokeWarning, match="is torn"):
        assert s.resume(tmp_path) == "whole"
    newest = saved(s, tmp_path, keep=1)
    assert list(tmp_path.iterdir()) == [newest]


def test_no_checkpoint_yet(s, tmp_path):
    assert s.resume(tmp_path) is None and s.resume(tmp_path / "absent") is None
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        s.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="create_directory"):
        s.save(tmp_path / "absent", create_directory=False)
    there = saved(s, tmp_path)
    with pytest.raises(FileNotFoundError, match=there.name):
        s.load(tmp_path, "another")


def test_the_newest_is_the_last_saved_even_with_fewer_steps(s, tmp_path):
    early = saved(s, tmp_path, "z")
    saved(train(s, 5), tmp_path, "y")
    s.load(early)
    saved(s, tmp_path, "a", extras="after going back")
    assert s.resume(tmp_path) == "after going back"


def test_keep_counts_names_that_differ_only_in_numbers(s, tmp_path):
    best = saved(s, tmp_path, "best", keep=1)
    epochs = [saved(s, tmp_path, f"epoch{n}-loss{1 / n:.2f}", keep=2) for n in (8, 9, 10)]
    unnamed = [saved(s, tmp_path, keep=1) for _ in range(2)]
    assert set(tmp_path.iterdir()) == {best, *epochs[1:], unnamed[1]}


def test_keep_deletes_only_what_is_ours(s, tmp_path):
    runs, elsewhere = tmp_path / "runs", saved(s, tmp_path / "elsewhere")
    old, damaged = saved(s, runs), saved(s, runs)
    flip(damaged / "manifest.json")
    shutil.copytree(old, runs / "milestone")
    (runs / elsewhere.name).symlink_to(elsewhere)
    (runs / "logs").mkdir()
    for name in ("logs/manifest.json", "stoke-x-backward-step-1.pt", f"{old.name}/notes.txt"):
        (runs / name).write_text("{}")
    theirs = set(tmp_path.rglob("*")) - set(old.iterdir()) | {old / "notes.txt"}
    newest = saved(s, runs, keep=1)
    assert set(tmp_path.rglob("*")) == theirs | {newest, *newest.iterdir()}


def test_a_link_to_the_newest_does_not_count_as_one_to_keep(s, tmp_path):
    first, second = saved(s, tmp_path), saved(s, tmp_path)
    (tmp_path / "latest").symlink_to(second)
    saved(s, tmp_path, keep=3)
    assert (first / "manifest.json").exists()


def test_a_newer_format_is_refused_and_never_passed_over_or_deleted(s, tmp_path):
    saved(s, tmp_path)
    file = saved(s, tmp_path) / "manifest.json"
    file.write_text(json.dumps({"format": "stoke_like", "format_version": 4}))
    for place in (tmp_path, file.parent):
        with pytest.raises(CheckpointError, match="version 4, which is newer.*Upgrade"):
            s.resume(place)
    saved(s, tmp_path, keep=1)
    assert file.exists()


def test_a_refused_last_write_leaves_nothing_behind(s, tmp_path, monkeypatch):
    write, first = Folder.write, saved(s, tmp_path)

    def full(folder, name, data):
        if name.endswith("state.json"):
            raise OSError(28, "No space left on device")
        write(folder, name, data)

    monkeypatch.setattr(Folder, "write", full)
    with pytest.raises(OSError, match="No space left"):
        saved(s, tmp_path, keep=1)
    assert list(tmp_path.iterdir()) == [first]


def test_any_fsspec_file_system_will_do(s, tmp_path):
    url = f"memory://{tmp_path.name}"
    tags = [train(s).save(url, extras=n, keep=1)[1] for n in range(2)]
    with stoke(model(seed=1)) as other:
        assert other.resume(url) == 1
        same(other.full_state_dict(), s.full_state_dict())
        with pytest.raises(FileNotFoundError):
            other.load(url, tags[0])


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep": True}, {"name": "../up"}])
def test_bad_options_are_refused(s, tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        s.save(tmp_path, **options)


def test_a_url_that_went_through_pathlib_is_refused(s):
    with pytest.raises(CheckpointError, match="Pass it as a str"):
        s.save(pathlib.Path("s3://bucket/run"))
