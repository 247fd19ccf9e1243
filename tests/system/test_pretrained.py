"""Pretrained models in real processes: downloads, and examples/finetune.py."""

import collections
import hashlib
import http.server
import json
import re
import threading
import time
from pydoc_data.topics import topics

import pytest
import torch
from harness.commands import ROOT
from harness.ranks import forked, run_script
from samples.pretrained import IDS, LLAMA, tokenizer

from stoke_like import CheckpointError, StokeError, from_pretrained
from stoke_like.data.order import epoch_order

IMPORTS = ["transformers.models.llama.modeling_llama"]
COMMIT = "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """The part of the Hub's protocol that a download needs. A model's name says what goes wrong."""

    def do_HEAD(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, model, *rest = path.split("/")
        files = {file.name: file for file in self.server.folder.iterdir()}
        name = rest[-1] if rest[:1] == ["resolve"] else None
        if model in ("misspelt", "gated"):
            return self.answer(401, error="GatedRepo" if model == "gated" else "RepoNotFound")
        if name is None:
            tree = [
                {"type": "file", "path": n, "size": f.stat().st_size, "oid": n}
                for n, f in files.items()
            ]
            info = {
                "id": f"test/{model}",
                "sha": COMMIT,
                "siblings": [{"rfilename": n} for n in files],
            }
            return self.answer(200, json.dumps(tree if rest[:1] == ["tree"] else info).encode())
        if name not in files or (model == "incomplete" and "00002-of" in name):
            return self.answer(404, error="EntryNotFound")
        if self.command == "GET":
            self.server.downloads[model, name] += 1
            if model == "failing" and "00002-of" in name:
                return self.answer(400)
            # Long enough for the other rank to want the same file.
            time.sleep(0.1)
        return self.answer(200, files[name].read_bytes())

    do_GET = do_HEAD

    def answer(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def download_each():
    outcomes = {}
    for name in ("whole", "misspelt", "gated", "incomplete", "failing"):
        try:
            outcomes[name] = from_pretrained(LLAMA.cls, f"test/{name}")(IDS).logits.tolist()
        except StokeError as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(outcomes))


def test_a_host_downloads_once_and_each_rank_is_told_what_went_wrong(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = LLAMA.write(tmp_path / "model", max_shard_size="8KB")
        server.downloads = collections.Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        hub |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": ""}
        hub |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        endings = forked(2, imports=IMPORTS, at_import=hub).finish(download_each)
        server.shutdown()
    counts = {name: n for (model, name), n in server.downloads.items() if model == "whole"}
    assert counts == {file.name: 1 for file in server.folder.iterdir()}
    log = "".join(ending.err for ending in endings)
    assert re.search(r"(?m)^Downloading test/whole: (\S+kB) of \1$", log) and "\x1b" not in log
    for ending in endings:
        outcomes = json.loads(ending.out)
        torch.testing.assert_close(torch.tensor(outcomes["whole"]), LLAMA.build()(IDS).logits)
        assert re.match("CheckpointError.*test/misspelt.*spelling", outcomes["misspelt"])
        assert re.match("CheckpointError.*test/gated.*gated.*HF_TOKEN", outcomes["gated"])
        assert re.match("(?s)CheckpointError.*model-00002-of", outcomes["incomplete"])
        assert re.match("(?s)CheckpointError.*test/failing.*download", outcomes["failing"])


def plain_torch(name, text, length, lora, rate):
    """The example in one process. Returns the perplexity before and after each of two epochs."""
    import peft
    from transformers import AutoTokenizer

    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text)["input_ids"])
    rows = [row[None] for row in tokens.split(length) if len(row) > 1]
    train, test = rows[: len(rows) * 9 // 10], rows[len(rows) * 9 // 10 :]
    torch.manual_seed(0)
    model = LLAMA.cls.from_pretrained(name, dtype=torch.float32)
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)

    def losses(model, rows):
        count = sum(row.numel() - 1 for row in rows)
        return (model(row, labels=row).loss * (row.numel() - 1) / count for row in rows)

    @torch.no_grad()
    def perplexity(model):
        return sum(losses(model, test)).exp().item()

    figures = [perplexity(model)]
    for epoch in range(2):
        order = torch.tensor(epoch_order(len(train), True, 0, epoch))
        for batch in order.split(24):
            optimizer.zero_grad()
            for loss in losses(model, [train[index] for index in batch]):
                loss.backward()
            optimizer.step()
        figures.append(perplexity(model))
    return figures, perplexity


def check_example(name, text, folder, length, lora, rate, legs):
    """One epoch on each of two backends gives plain torch's figures, and a folder that has them."""
    (folder / "text.txt").write_text(text)
    words = [folder / "text.txt", folder / "out", "--model", name, "--length", length, "--lr", rate]
    figures = []
    for epochs, (backend, count) in enumerate(legs, 1):
        more = ["--epochs", epochs, *["--lora"] * lora]
        out = run_script(ROOT / "examples/finetune.py", count, *words, *more, backend=backend).out
        figures += map(float, re.findall(r"perplexity .*: ([\d.]+)", out))
    (before, first, second), perplexity = plain_torch(name, text, length, lora, rate)
    print(f"The example: {figures}. Plain torch: {[before, first, second]}.")
    assert figures == pytest.approx([before, first, first, second], rel=1e-4)
    assert second < 0.99 * before
    written = LLAMA.cls.from_pretrained(folder / "out", dtype=torch.float32)
    assert perplexity(written) == pytest.approx(second, rel=1e-4)
    assert (folder / "out" / "tokenizer.json").exists()


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_example_on_a_tiny_model(lora, tmp_path):
    words = [f"w{index}" for index in range(32)]
    tokenizer(words).save_pretrained(LLAMA.write(tmp_path / "base"))
    text = " ".join(words[index * index % 29] for index in range(8 * 30 + 3))
    check_example(tmp_path / "base", text, tmp_path, 8, lora, 0.02, [("fsdp2", 2), ("single", 1)])


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("name", "lora", "second"),
    [
        ("distilbert/distilgpt2", False, ("deepspeed-zero3", 2)),
        ("HuggingFaceTB/SmolLM2-135M", True, ("single", 1)),
    ],
)
def test_the_example_on_a_real_model(name, lora, second, tmp_path):
    try:
        from_pretrained(LLAMA.cls, name)
    except CheckpointError as error:
        pytest.skip(str(error))
    text = " ".join(topics["exceptions"].split()[:150])
    legs = [("fsdp2", 2), second]
    check_example(name, text, tmp_path, 16, lora, 1e-3 if lora else 5e-5, legs)
