"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import re
import sys

import pytest
from launching import TESTS, run, run_ranks

import stoke_like

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def program(page, folder):
    script = folder / "train.py"
    script.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())))
    return script


def test_the_readme_trains_and_then_resumes_on_another_backend(tmp_path):
    script = program("README.md", tmp_path)
    first = run([sys.executable, script], cwd=tmp_path).stdout
    losses = [float(loss) for loss in re.findall(r"EMA Loss: (\S+)", first)]
    assert len(losses) == 3 and losses[-1] < 0.2 and len(list(tmp_path.glob("runs/first/*"))) == 2
    flags = ["--backend", "deepspeed-zero2", "--precision", "bf16"]
    second = run_ranks(script, 2, flags=flags, cwd=tmp_path).stdout
    assert "Loaded" in second and "EMA Loss" not in second


def test_the_tutorial_on_three_ranks(tmp_path):
    script = program("docs/tutorial.md", tmp_path)
    done = run_ranks(script, 3, flags=["--backend", "fsdp2"], cwd=tmp_path)
    assert "mean error" in done.stdout and done.stdout.count("Saved") == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    members = [name for name in dir(stoke_like.Stoke) if not name.startswith("_")]
    assert [name for name in (*stoke_like.__all__, *members) if name not in manual] == []
