"""One cell of the zoo: an architecture trained on a backend, and by plain torch for comparison."""

import functools
import warnings

import attrs
import torch
from contract.job import TOLERANCE, Job, sgd

from stoke_like import Stoke, StokeError, StokeWarning
from zoo import from_torch, from_transformers
from zoo.architecture import BATCH

ARCHITECTURES = from_transformers.ARCHITECTURES | from_torch.ARCHITECTURES
_BY_NAME = ARCHITECTURES | from_transformers.WITH_TWO_KEY_HEADS
UPDATES, ACCUMULATION = 2, 2
#: As in the contract. An output magnifies the rounding of the weights, by up to a hundred times.
OUTPUT_TOLERANCE = 1e-4
_keepers = []


@attrs.frozen
class Result:
    """What a rank has after the last update."""

    #: The whole state dict. Only rank 0's is compared.
    state: dict
    #: The loss and the main output of an evaluation forward, on a batch of this rank's own.
    evaluation: tuple


@attrs.frozen
class Refusal:
    """The message of the `StokeError` that ended a rank's cell."""

    message: str


@functools.cache
def _batches(name, rank):
    """A rank's windows of micro-batches, and its batch for evaluation."""
    torch.manual_seed(100 + rank)
    batch = _BY_NAME[name].batch
    return [[batch() for _ in range(ACCUMULATION)] for _ in range(UPDATES)], batch()


def _build(name, seed):
    torch.manual_seed(seed)
    return _BY_NAME[name].build().train()


@torch.no_grad()
def _evaluate(name, model, batch):
    return _BY_NAME[name].forward(model, batch)


@functools.cache
def in_plain_torch(name, world):
    """Each rank's `Result`, from one process that plays the micro-batches of all ranks.

    Batch norm's statistics and spectral norm's vectors depend on the forwards that a rank has
    made, and Stoke gives all ranks those of rank 0 after each update. So each rank's micro-batches
    start from the buffers of the last update, and rank 0's come last and leave theirs.
    """
    model, forward = _build(name, seed=0), _BY_NAME[name].forward
    optimizer = sgd(model)
    for update in range(UPDATES):
        optimizer.zero_grad()
        buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
        for rank in reversed(range(world)):
            for key, buffer in buffers.items():
                model.get_buffer(key).data = buffer.clone()
            for batch in _batches(name, rank)[0][update]:
                (forward(model, batch)[0] / (ACCUMULATION * world)).backward()
        _require_movement(optimizer)
        optimizer.step()
    # Copied first, because some models change their weights for evaluation.
    state = {key: value.clone() for key, value in model.state_dict().items()}
    model.eval()
    return [Result(state, _evaluate(name, model, _batches(name, r)[1])) for r in range(world)]


def _require_movement(optimizer):
    """The gradients must move most parameters visibly. Weight decay would move them anyway."""
    (group,) = optimizer.param_groups
    steps = [group["lr"] * p.grad.abs().max() for p in group["params"] if p.grad is not None]
    steps = torch.stack(steps)
    assert steps.max() > 100 * TOLERANCE and steps.median() > 10 * TOLERANCE, steps


def keep_the_group():
    """Hold the process group open, which would take each Stoke longer to start than its work."""
    options = {"backend": "ddp", "verbose": False, "timeout": 60}
    _keepers.append(Stoke(torch.nn.Linear(1, 1), sgd, None, 1, **options))


def on_a_backend(name, backend, folder, configs, mesh=None):
    """This rank's `Result` or `Refusal`. Any other error, and any `StokeWarning`, is raised."""
    with warnings.catch_warnings(), Job(backend, folder, mesh) as job:
        warnings.simplefilter("error", StokeWarning)
        try:
            return _train_with_a_resume(name, job, configs)
        except StokeError as error:
            return Refusal(str(error))


def _train_with_a_resume(name, job, configs):
    (first, second), held_out = _batches(name, job.data_rank)
    options = {"batch_size_per_device": BATCH, "grad_accum_steps": ACCUMULATION, "configs": configs}

    s = job.stoke(_build(name, seed=0), **options)
    _update(name, s, first)
    s.save(job.folder)
    s.close()

    s = job.stoke(_build(name, seed=1), **options)
    assert s.resume(job.folder) is not None
    _update(name, s, second)
    assert s.optimizer_steps == UPDATES
    state = {key: value.clone() for key, value in (s.full_state_dict() or {}).items()}
    s.model_access.eval()
    return Result(state, _evaluate(name, s.model, held_out))


def _update(name, s, window):
    for batch in window:
        s.backward(_BY_NAME[name].forward(s.model, batch)[0])
        applied = s.step()
    assert applied


def require_the_same(results, expected):
    """Compare the `Result` of each rank with plain torch's."""
    assert list(results[0].state) == list(expected[0].state)
    torch.testing.assert_close(results[0].state, expected[0].state, atol=TOLERANCE, rtol=0)
    for rank, (result, plain) in enumerate(zip(results, expected, strict=True)):
        torch.testing.assert_close(
            result.evaluation,
            plain.evaluation,
            atol=OUTPUT_TOLERANCE,
            rtol=0,
            msg=lambda text, rank=rank: f"The evaluation on rank {rank} differs. {text}",
        )
