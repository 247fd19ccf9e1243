"""Two ranks and the real storage clients, against emulators."""

import contextlib
import io
import json
import os

import fsspec
import pytest
import torch
from harness import clouds
from harness.ranks import launched, on_ranks
from samples.saved_runs import model, same, stoke, train

from stoke_like import CheckpointError, StokeWarning, local_path
from stoke_like.checkpoint import storage
from stoke_like.cli import main


def weights(s):
    return s.broadcast(s.full_state_dict())


def fresh():
    return stoke(model(seed=1), backend="ddp")


def round_trip(s, url, store):
    assert s.resume(url) is None
    tags = [train(s).save(url, extras=n, keep=2, blocking=n != 1)[1] for n in range(3)]
    store.invalidate_cache()
    assert {path.split("/")[-2] for path in store.find(url)} == set(tags[1:])
    with fresh() as other:
        assert other.load(url, tags[1]) == other.load(f"{url}/{tags[1]}") == 1
        assert other.resume(url) == 2
        same(weights(train(other)), weights(train(s)), 1e-6)


def brackets(s, url, store):
    url += "/layers[64,64]*"
    for n in range(2):
        _, tag = train(s).save(url, "[a]", extras=n, keep=1)
    assert s.resume(url) == s.load(url, tag) == 1
    assert storage.open_folder(url).names() == [tag]
    assert json.loads(local_path(f"{url}/{tag}/manifest.json").read_text())["tag"] == tag


def bulk(s, url, store):
    """Brackets must not reach another folder, and a request that fails quietly leaves nothing."""
    names = [f"{number}.safetensors" for number in range(6)]
    if not s.is_main:
        return
    store.pipe({f"{url}/{place}/{name}": b"x" for place in ("a", "b", "[b]") for name in names})
    root, singles = storage.open_folder(url), []
    with pytest.MonkeyPatch.context() as patch:
        (root / "[b]").remove_all(names)
        patch.setattr(storage.RemoteFolder, "remove", lambda _, name: singles.append(name))
        (root / "a").remove_all([*names, "absent"])
    assert (singles, root.names(), (root / "b").names()) == ([], ["b"], names)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(root.filesystem, "rm", lambda *_, **__: None)
        (root / "b").remove_all(names)
    assert not root.names()


def neighbours(s, url, store):
    if s.is_main:
        store.pipe_file(f"{url}/empty/manifest.json", b"")
        store.pipe_file(f"{url}/large/manifest.json", b"[" * 100_000)
    s.save(url, extras="whole", keep=1)
    assert s.resume(url) == "whole"


def damage(s, url, store):
    s.save(url, "a", extras="replaced")
    s.save(url, "a", extras="older")
    _, tag = s.save(url, "b", extras="newer")
    store.invalidate_cache()
    files = sorted(store.find(url))
    assert len(files) == 2 * 6
    damaged = [path for path in files if path.endswith(".safetensors")][-1]
    s.barrier()
    if s.is_main:
        store.pipe_file(damaged, store.cat_file(damaged)[:-1])
    with pytest.raises(CheckpointError, match=damaged.split("/")[-1]):
        s.load(url, tag)
    with pytest.warns(StokeWarning, match=tag) if s.is_main else contextlib.nullcontext():
        assert s.resume(url) == "older"


def retries(s, url, store):
    """The first try of every transfer fails, and then every try on one rank."""
    store, tried, broken = storage.open_folder(url).filesystem, set(), []

    def flaky(call):
        def attempt(path, *args, **kwargs):
            if broken or (call, path) not in tried:
                tried.add((call, path))
                raise ConnectionResetError("the connection was reset")
            return call(path, *args, **kwargs)

        return attempt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_PAUSES", (0.01, 0.01))
        for name in ("pipe_file", "cat_file", "ls", "rm_file"):
            patch.setattr(store, name, flaky(getattr(store, name)))
        s.save(url, extras="through")
        assert s.resume(url) == "through" and len(tried) > 4
        broken += [True] * s.rank
        with pytest.raises(CheckpointError, match="rank 1: .*connection was reset"):
            s.save(url, keep=1)
    assert s.resume(url) == "through"


def export(s, url, store):
    s.save(f"{url}/run")
    if s.is_main:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert main(["checkpoint", "verify", f"{url}/run", "--json"]) == 0
        assert [row["world_size"] for row in json.loads(out.getvalue())] == [2]
        words = ["checkpoint", "export", f"{url}/run", f"{url}/out", "--max-shard-size", "400"]
        assert main(words) == 0
    with fresh() as other:
        other.load(f"{url}/out")
        same(weights(other), weights(s))


def foreign_file(s, url, store):
    for seed in (2, 3):
        if s.is_main:
            torch.save(model(seed=seed).state_dict(), data := io.BytesIO())
            store.pipe_file(f"{url}/weights.pt", data.getvalue())
        s.load(f"{url}/weights.pt")
        same(weights(s), model(seed=seed).state_dict())
        path = local_path(f"{url}/weights.pt")
        assert s.broadcast(path) == path
        s.barrier()


@pytest.fixture(scope="module", params=["s3", "gs", "az"])
def protocol(request):
    if reason := clouds.why_not(request.param):
        pytest.skip(reason)
    return request.param


@pytest.fixture(scope="module")
def ranks(protocol, tmp_path_factory):
    """Launched, because the clients read their variables when they are imported."""
    folder = tmp_path_factory.mktemp("remote")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(clouds.PREFIXES)]:
            patch.delenv(name)
        with (
            clouds.serving([protocol], folder) as variables,
            launched(2, variables=variables | {"XDG_CACHE_HOME": str(folder / "cache")}) as ranks,
        ):
            yield ranks


@on_ranks
@pytest.mark.parametrize(
    "check", [round_trip, brackets, bulk, neighbours, damage, retries, export, foreign_file]
)
def test_through_the_real_client(protocol, check):
    store = fsspec.filesystem(protocol)
    with stoke(backend="fsdp2") as s:
        if s.is_main and protocol != "gs" and not store.exists("bucket"):
            store.mkdir("bucket")
        s.barrier()
        check(s, f"{protocol}://bucket/{check.__name__}", store)
    # Such as a folder called "s3:".
    assert not os.listdir()
