"""A pretrained model is read and written without ever being whole on one rank."""

import re
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from harness.ranks import forked
from samples.pretrained import LLAMA

from stoke_like import Stoke, from_pretrained

IMPORTS = ["deepspeed", "transformers.models.llama.modeling_llama"]


def private_memory():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def load_and_write(backend, folder, dtype, tensor=1, kept=[]):  # noqa: B006 (freed memory would hide a peak)
    """The rise of this rank's private memory at its highest, and the processor time it took."""
    peak, done = [before := private_memory()], threading.Event()

    def watch():
        while not done.wait(0.002):
            peak[0] = max(peak[0], private_memory())
        peak.append(time.thread_time())

    (watcher := threading.Thread(target=watch)).start()
    start = time.process_time()
    model = from_pretrained(LLAMA.cls, folder, dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"backend": backend, "tensor_parallel": tensor, "verbose": False}
    kept.append(s := Stoke(model, optimizer, None, 1, **options))
    s.save_pretrained(f"{folder}-out", dtype=dtype)
    done.set()
    watcher.join()
    return peak[0] - before, time.process_time() - start - peak[1]


def write_model(kind, scale, dtype, folder, **sizes):
    """Returns its size in fp32. Half of a Llama is in its embedding and its head."""
    import transformers

    config = dict(hidden_size=1024 if scale else 64, num_hidden_layers=1)
    config |= dict(num_attention_heads=8, num_key_value_heads=8, intermediate_size=1024)
    if scale and kind == "Llama":
        config |= dict(num_hidden_layers=7 * scale, vocab_size=26000 * scale)
    elif scale:
        config |= dict(num_hidden_layers=6 * scale, vocab_size=1000, num_local_experts=4)
    cls = getattr(transformers, f"{kind}ForCausalLM")
    with torch.device("meta"):
        model = cls(cls.config_class(**config | sizes)).to(dtype)
    # Far faster than the initializers, and no two rows are alike.
    noise = torch.randn(2**16 + 1).to(dtype)
    for parameter in model.to_empty(device="cpu").parameters():
        for part in parameter.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
        noise = noise.roll(1)
    model.save_pretrained(folder)
    return 4 * model.num_parameters()


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory from /proc")
@pytest.mark.parametrize(
    ("kind", "dtype"), [("Llama", torch.bfloat16), ("Mixtral", torch.float32)], ids=str
)
def test_four_ranks_need_under_half_of_the_model_and_linear_time(kind, dtype, tmp_path):
    """Llama's weights are converted as they are read and written, and Mixtral's are fused."""
    from safetensors import safe_open

    sizes = {scale: write_model(kind, scale, dtype, tmp_path / str(scale)) for scale in (0, 1, 3)}
    assert sizes[1] > 400e6
    for backend in ("fsdp2", "deepspeed-zero3"):
        with forked(4, imports=IMPORTS, at_import={"DS_ACCELERATOR": "cpu"}) as ranks:
            # The smallest pays for the imports.
            runs = {n: ranks.call(load_and_write, backend, tmp_path / str(n), dtype) for n in sizes}
        share = {n: max(rise for rise, _ in runs[n]) / sizes[n] for n in (1, 3)}
        seconds = {n: sum(spent for _, spent in runs[n]) for n in (1, 3)}
        for n in (1, 3):
            print(f"{kind}, {sizes[n] / 1e6:.0f} MB, {backend}: {share[n]:.2f}, {seconds[n]:.1f} s")
        assert all(0.2 < value < 0.5 for value in share.values())
        assert seconds[3] / sizes[3] < 1.5 * seconds[1] / sizes[1]
        given, got = (safe_open(tmp_path / n / "model.safetensors", "pt") for n in ("1", "1-out"))
        assert (keys := given.keys()) == got.keys()
        assert all(torch.equal(given.get_tensor(key), got.get_tensor(key)) for key in keys)


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory from /proc")
@pytest.mark.parametrize(("backend", "tensor"), [("ddp", 4), ("fsdp2", 2), ("deepspeed-zero3", 2)])
def test_a_cut_model_is_never_whole_on_a_rank(backend, tensor, tmp_path):
    from safetensors import safe_open

    dtype, blocks = torch.bfloat16, {"num_hidden_layers": 20, "vocab_size": 1000}
    write_model("Llama", 0, dtype, tmp_path / "0")
    size = write_model("Llama", 1, dtype, tmp_path / "1", **blocks)
    with forked(4, imports=IMPORTS, at_import={"DS_ACCELERATOR": "cpu"}) as ranks:
        # The small one pays for the imports.
        _, runs = (ranks.call(load_and_write, backend, tmp_path / n, dtype, tensor) for n in "01")
    share = max(rise for rise, _ in runs) / size
    print(f"{size / 1e6:.0f} MB, {backend}, tensor size {tensor}: {share:.2f}")
    assert size > 400e6 and 0.2 < share < 0.4
    given, got = (safe_open(tmp_path / n / "model.safetensors", "pt") for n in ("1", "1-out"))
    assert (keys := given.keys()) == got.keys()
    assert all(torch.equal(given.get_tensor(key), got.get_tensor(key)) for key in keys)
