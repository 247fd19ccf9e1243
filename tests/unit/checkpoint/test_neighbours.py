"""What else a folder may hold, files beyond the limits, and odd characters in paths."""

import errno
import json
import os
import shutil
import tracemalloc

import fsspec
import pytest
from samples.folders import job, rewrite_file, rewrite_manifest, step

from stoke_like import CheckpointError, StokeWarning, local_path
from stoke_like.checkpoint import limits
from stoke_like.cli import main

pytestmark = pytest.mark.filterwarnings("error::stoke_like.StokeWarning")
ODD = {
    "nested": lambda path: path.write_text("[" * 100_000),
    "huge": lambda path: (path.touch(), os.truncate(path, 2**36)),
    "many_lists": lambda path: path.write_text("[" + "[]," * 1_000_000 + "[]]"),
    "no_text": lambda path: path.write_bytes(b"\xff\xfe\0"),
    "broken_link": lambda path: path.symlink_to("moved"),
    "loop": lambda path: path.symlink_to(path.name),
    "pipe": os.mkfifo,
    "folder": os.mkdir,
}


@pytest.fixture(scope="module")
def s():
    with job() as s:
        yield s


def saved(s, folder, name=None, **options):
    return folder / step(s).save(folder, name, **options)[1]


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.parametrize("odd", ODD)
def test_a_users_odd_files_are_left_alone(s, tmp_path, odd, little_memory):
    for folder in ("data", "stoke-data"):
        (tmp_path / folder).mkdir()
        ODD[odd](tmp_path / folder / "manifest.json")
    for name in (
        "manifest.json",
        "latest",
        "stoke-x",
        "202401011200.manifest",
        os.fsdecode(b"\xff"),
    ):
        ODD[odd](tmp_path / name)
    before = set(tmp_path.iterdir())
    assert s.resume(tmp_path) is None
    saved(s, tmp_path)
    newest = saved(s, tmp_path, keep=1, extras="whole")
    assert s.resume(tmp_path) == "whole" and set(tmp_path.iterdir()) == before | {newest}


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("kind", ["manifest.json", "*.state.json", "*.rank0.json", "*.safetensors"])
def test_an_odd_file_in_a_checkpoint_is_damage(s, tmp_path, kind, odd, little_memory):
    saved(s, tmp_path, "a", extras="whole")
    (file,) = saved(s, tmp_path, "b").glob(kind)
    file.unlink()
    ODD[odd](file)
    with pytest.warns(StokeWarning, match=f"Passed over: .*{file}"):
        assert s.resume(tmp_path) == "whole"
    assert s.load(saved(s, tmp_path, "c", keep=1, extras=1)) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"sequence": "2"},
        {"files": {}},
        {"files": []},
        {"summary": None},
        {"lineage": {"leg": "a", "seen": {"a": None}}},
        {"lineage": 3},
        {"more": [[]] * 100_000},
        {"more": json.loads("[" * 600 + "]" * 600)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_manifest_with_the_right_checksum_and_wrong_content(s, tmp_path, change):
    saved(s, tmp_path, extras="whole")
    rewrite_manifest(saved(s, tmp_path), **change)
    with pytest.warns(StokeWarning, match="Passed over: .*manifest.json"):
        assert s.resume(tmp_path) == "whole"


def test_unknown_keys_of_a_manifest_are_ignored(s, tmp_path):
    checkpoint = saved(s, tmp_path, extras="whole")
    lineage = json.loads((checkpoint / "manifest.json").read_text())["lineage"]
    rewrite_manifest(checkpoint, later=1, lineage=lineage | {"later": 2})
    assert s.resume(tmp_path) == "whole"


@pytest.mark.parametrize("kind", ["*.state.json", "*.rank0.json"])
def test_deep_json_is_refused_but_brackets_in_text_are_not(s, tmp_path, kind):
    text = '\\"' + "[{" * 2**20 + "\\"
    checkpoint = saved(s, tmp_path, extras=[text, text])
    assert s.load(checkpoint) == [text, text]
    rewrite_file(checkpoint, kind, lambda _: b"[" * 100_000 + b"]" * 100_000)
    with pytest.raises(CheckpointError, match="limit of 500 levels"):
        s.load(checkpoint)


@pytest.mark.parametrize("limit", ["MANIFEST_BYTES", "STATE_BYTES", "RANK_BYTES"])
def test_what_could_not_be_loaded_is_not_saved(s, tmp_path, monkeypatch, limit):
    first = saved(s, tmp_path)
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(CheckpointError, match="bytes, and the limit is"):
        saved(s, tmp_path, keep=1)
    assert list(tmp_path.iterdir()) == [first]


@pytest.mark.parametrize("odd", ["nested", "huge"])
def test_an_index_beyond_the_limits_is_refused(s, tmp_path, odd, little_memory):
    ODD[odd](tmp_path / "model.safetensors.index.json")
    with pytest.raises(CheckpointError, match="index.json .* limit"):
        s.load(tmp_path)


def test_unreadable_folders_are_passed_over_but_a_failing_disk_is_not(s, tmp_path, monkeypatch):
    """Permissions do not bind the superuser, so the refusal is put in."""
    saved(s, tmp_path, extras="whole")
    closed, listdir, code = [saved(s, tmp_path), tmp_path / "private"], os.listdir, errno.EACCES
    closed[1].mkdir()

    def refusing(path):
        if path in map(str, closed):
            raise OSError(code, os.strerror(code))
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    with pytest.warns(StokeWarning, match=f"Passed over: {closed[0]} cannot be read"):
        assert s.resume(tmp_path) == "whole"
    saved(s, tmp_path, keep=1)
    code = errno.EIO
    with pytest.raises(CheckpointError, match="Input/output error"):
        s.resume(tmp_path)


def test_names_that_are_no_utf_8(tmp_path, capsys):
    name = os.fsdecode(b"caf\xe9")
    with job(verbose=True) as s:
        saved(s, tmp_path, extras="whole")
        shutil.move(saved(s, tmp_path, extras="renamed"), tmp_path / name)
        assert s.resume(tmp_path) == "renamed"
    assert main(["checkpoint", "list", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count(r"caf\udce9") == 2


@pytest.mark.parametrize("name", ["layers[64,64]", "a*b", "why?", "**", "[a", "{a,b} #1 %20"])
@pytest.mark.parametrize("prefix", ["", "file://", "memory://", "simplecache::memory://"])
def test_glob_characters_are_taken_as_they_are(s, tmp_path, monkeypatch, prefix, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    url = f"{prefix}{tmp_path}/{name}"
    tags = [step(s).save(url, name, extras=n, keep=1)[1] for n in range(2)]
    assert s.resume(url) == s.load(url, tags[1]) == 1
    assert main(["checkpoint", "export", url, f"{url}/out"]) == 0
    s.load(f"{url}/out")
    store, path = fsspec.url_to_fs(url)
    assert {entry.rpartition("/")[2] for entry in store.ls(path, detail=False)} == {tags[1], "out"}
    copy = local_path(f"{url}/out/model.safetensors", cache_dir=tmp_path / f"cache {name}")
    assert copy.name == "model.safetensors" and copy.stat().st_size
