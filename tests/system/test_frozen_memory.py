"""A pretrained reference model is sharded and used without ever being whole on one rank."""

import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from harness.ranks import forked
from samples.language_models import batch, causal

import stoke_like


def private_memory():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_and_logits(folder):
    """How far loading and one call raise this rank's private memory, and the call's result."""
    from transformers import LlamaForCausalLM

    student = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(student.parameters())
    with stoke_like.Stoke(student, optimizer, None, 1, backend="ddp", verbose=False) as s:
        seen, done = [private_memory()], threading.Event()

        def watch():
            while not done.wait(0.002):
                seen.append(private_memory())

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        model = stoke_like.from_pretrained(LlamaForCausalLM, folder, dtype=torch.float32)
        logits = s.add_frozen(model, shard=True)(batch()["input_ids"]).logits
        done.set()
        watcher.join()
    return max(seen) - seen[0], logits.tolist()


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory from /proc")
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_four_ranks_peak_under_half_of_the_model(stored, tmp_path):
    """A file in fp32 is mapped, and one in bf16 is converted as it is read."""
    sizes = dict(hidden_size=768, intermediate_size=2048, num_hidden_layers=16)
    causal().save_pretrained(tmp_path / "tiny")
    causal(**sizes, initializer_range=0.02).to(stored).save_pretrained(tmp_path / "large")
    model = type(causal()).from_pretrained(tmp_path / "large", dtype=torch.float32)
    size = 4 * model.num_parameters()
    with forked(4, imports=["transformers.models.llama.modeling_llama"]) as ranks:
        ranks.call(peak_and_logits, tmp_path / "tiny")  # It pays for the imports.
        results = ranks.call(peak_and_logits, tmp_path / "large")
    print(f"{size / 1e6:.0f} MB: {[round(peak / size, 2) for peak, _ in results]}")
    with torch.no_grad():
        expected = model(batch()["input_ids"]).logits
    for peak, logits in results:
        assert 0.2 < peak / size < 0.5
        torch.testing.assert_close(torch.tensor(logits), expected)
