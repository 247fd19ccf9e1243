"""A language model's step with `chunked_loss=True`, beside the plain loop. Run in one process."""

import argparse
import copy
import json

import torch
from common import Row, peak_memory, race, require_same
from transformers import LlamaConfig, LlamaForCausalLM

from stoke_like import Stoke

VOCABULARY, TEXTS, LENGTH, WIDTH = 32_000, 4, 512, 128


def measure(gpu: bool, memory: bool) -> Row:
    device = torch.device("cuda" if gpu else "cpu")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
    )
    plain = LlamaForCausalLM(config).to(device)
    own, ids = copy.deepcopy(plain), torch.randint(VOCABULARY, (TEXTS, LENGTH), device=device)
    optimizer, other = (torch.optim.SGD(model.parameters(), 0.1) for model in (plain, own))
    s = Stoke(own, other, None, TEXTS, gpu=gpu, chunked_loss=True, verbose=False)

    def by_hand() -> None:
        plain(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def ours() -> None:
        s.backward(s.model(ids, labels=ids).loss)
        s.step()

    by_hand()
    ours()
    if memory:
        base, peak = (peak_memory(step, device) for step in (by_hand, ours))
        row: Row = {"bytes": base, "ratios": {"stoke_like": [peak / base] * 3}}
        row |= {"label": "Peak memory", "target": 0.3}
    else:
        row = race({"by hand": by_hand, "stoke_like": ours}, 7, device)
        row |= {"label": "Time", "target": 1.1}
    require_same({"by hand": plain.state_dict(), "stoke_like": s.full_state_dict()}, 1e-5)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--memory", action="store_true")
    torch.set_num_threads(1)
    print(json.dumps(measure(**vars(parser.parse_args()))))
