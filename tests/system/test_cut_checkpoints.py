"""One run goes from one process through tensor, context and FSDP2 set-ups, and back."""

import warnings

import torch
from contract.language_models import language_model, padded, tokens
from harness.ranks import forked, torchrun_variables

from stoke_like import ClipGradNormConfig, Stoke, StokeWarning

BATCHES_PER_WINDOW, MAX_NORM = 8, 2.0
#: Each set-up, and how many of the batches of two texts the run has seen when it leaves that one.
TOUR = [
    ({"backend": "single"}, 2),
    ({"backend": "ddp", "tensor_parallel": 2}, 8),
    ({"backend": "ddp", "context_parallel": 2}, 12),
    ({"backend": "fsdp2"}, 20),
    ({"backend": "fsdp2", "tensor_parallel": 2, "context_parallel": 2}, 22),
    ({"backend": "fsdp2", "tensor_parallel": 2}, 26),
    ({"backend": "single"}, 32),
]


def model_from(seed):
    torch.manual_seed(seed)
    # Its norms of queries and keys are uncut parameters within a cut region.
    return language_model("qwen3", tie_word_embeddings=True)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.05)


def decay(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=10)


def leg(folder, set_up, end):
    options = set_up | {"global_batch_size": 2 * BATCHES_PER_WINDOW, "verbose": False}
    options |= {"scheduler": decay, "grad_clip": ClipGradNormConfig(MAX_NORM), "timeout": 60}
    with Stoke(model_from(end), sgd, None, 2, **options) as s, warnings.catch_warnings():
        warnings.simplefilter("error", StokeWarning)
        warnings.filterwarnings("ignore", ".*random streams")
        batches = [padded(number) for number in range(TOUR[-1][1])]
        texts = [{key: rows[row] for key, rows in b.items()} for b in batches for row in (0, 1)]
        seen = (s.resume(folder) or {"seen": 0})["seen"]
        for batch in s.DataLoader(texts):
            s.backward(s.model(**batch).loss, weight=tokens(batch))
            s.step()
            if (seen := seen + s.data_world_size) == end:
                s.save(folder, extras={"seen": seen})
                break
        return s.full_state_dict()


def plain_torch():
    model = model_from(TOUR[0][1])
    scheduler = decay(optimizer := sgd(model))
    for first in range(0, TOUR[-1][1], BATCHES_PER_WINDOW):
        batches = [padded(first + number) for number in range(BATCHES_PER_WINDOW)]
        total = sum(map(tokens, batches))
        optimizer.zero_grad()
        sum(model(**batch).loss * tokens(batch) / total for batch in batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def test_one_run_passes_through_every_kind_of_set_up(tmp_path):
    """Most saves are in mid-window, and the loader goes on where the last one stopped."""
    imports = ["transformers.models.qwen3.modeling_qwen3"]
    with forked(4, imports=imports, variables=torchrun_variables(4)) as ranks:
        for set_up, end in TOUR:
            if set_up["backend"] == "single":
                weights = leg(tmp_path, set_up, end)
            else:
                ranks.call(leg, tmp_path, set_up, end)
    torch.testing.assert_close(dict(weights), dict(plain_torch()), atol=1e-5, rtol=0)
    start = model_from(TOUR[0][1]).state_dict()
    assert max((weights[key] - start[key]).abs().max() for key in start) > 1e-2
