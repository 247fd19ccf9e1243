"""How much memory a rank is taken to have, and the margin on an estimate."""

import pytest

from stoke_like.choosing.limit import Limit, host_memory
from stoke_like.memory.candidate import Estimate
from stoke_like.validation.request import read_request


@pytest.mark.parametrize(
    ("given", "size"),
    [("80GB", 80 * 10**9), ("24GiB", 24 * 2**30), ("1.5 mb", 1_500_000), (123, 123), (8e9, 8e9)],
)
def test_sizes(given, size):
    assert read_request({"memory": given}, {}).request.memory == size


@pytest.mark.parametrize("given", ["lots", "GB", "80 apples", "-1GB", 0, float("inf"), [1]])
def test_what_is_no_size(given):
    assert [problem.rule for problem in read_request({"memory": given}, {}).problems] == [
        "bad-value"
    ]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}),
        ("0::/not/mounted", {"memory.max": "5000"}),
        ("3:cpu:/a\n2:memory:/b", {"memory/b/memory.limit_in_bytes": "5000", "a/memory.max": "1"}),
    ],
)
def test_the_tightest_cgroup_counts(tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_memory(tmp_path, tmp_path / "membership") == 5000
    assert host_memory(tmp_path, tmp_path / "absent") > 10**8


@pytest.mark.parametrize("peak", [10**6, 70 * 10**9])
def test_cuda_has_the_larger_margin_and_what_is_needed_is_enough(peak):
    loose, tight = (Estimate(peak=peak, parts={}, sent=0, is_loose=own) for own in (True, False))
    cpu, cuda = (Limit(0, device).needed_for(loose) for device in ("cpu", "cuda"))
    assert peak < Limit(0, "cpu").needed_for(tight) < cpu < cuda < 1.4 * peak
    assert Limit(cuda, "cuda").admits(loose) and not Limit(cuda - 1, "cuda").admits(loose)
