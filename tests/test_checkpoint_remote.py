"""Two ranks and the real storage clients, against emulators. See programs/checkpoint_remote.py."""

import os

import clouds
import pytest
from launching import TESTS, run_ranks

PROTOCOLS = ["s3", "gs", "az"]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    (folder / "cwd").mkdir()
    protocols = [protocol for protocol in PROTOCOLS if not clouds.why_not(protocol)]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(clouds.PREFIXES)]:
            patch.delenv(name)
        with clouds.serving(protocols, folder) as variables:
            done = run_ranks(
                TESTS / "programs" / "checkpoint_remote.py",
                2,
                folder,
                *protocols,
                env=variables | {"XDG_CACHE_HOME": str(folder / "cache"), "OMP_NUM_THREADS": "1"},
                cwd=folder / "cwd",
                timeout=280,
                check=False,
            )
    return folder, done


@pytest.mark.parametrize("check", ["round_trip", "damage", "retries", "export", "foreign_file"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_through_the_real_client(request, protocol, check):
    if reason := clouds.why_not(protocol):
        pytest.skip(reason)
    folder, done = request.getfixturevalue("launch")
    passed = [name for file in folder.glob("passed.*") for name in file.read_text().split()]
    assert passed.count(f"{protocol}:{check}") == 2, done.stderr[-6000:]
    assert done.returncode == 0, done.stderr[-6000:]
    # Such as a folder called "s3:".
    assert not list((folder / "cwd").iterdir())
