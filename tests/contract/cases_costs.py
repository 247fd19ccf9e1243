"""What a step may cost, in things that can be counted."""

import collections

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

from contract.job import sgd
from contract.registry import case
from stoke_like import ClipGradNormConfig
from stoke_like.runtime import transfers
from stoke_like.runtime.patching import replace


class Operations(TorchDispatchMode):
    """Sees collectives that the libraries make from C++, too."""

    def __init__(self):
        super().__init__()
        self.sent, self.counts = [], collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[str(function)] += 1
        if function.namespace == "c10d" and not function.__name__.startswith("recv"):
            self.sent += [t for t in tree_leaves(args[0]) if isinstance(t, torch.Tensor)]
        return function(*args, **(kwargs or {}))


def one_steady_update(job, s):
    x, y = job.samples(3 * s.effective_batch_size)
    batches = iter(s.DataLoader(TensorDataset(x.cpu(), y.cpu())))
    for _ in range(3):
        with Operations() as operations:
            for _ in range(s.grad_accum):
                x, y = next(batches)
                s.backward(s.loss(s.model(x), y))
                result = s.step()
        assert result
    return operations


@case(
    applies=lambda backend: backend.name in ("ddp", "deepspeed-zero0", "horovod"),
    one=dict(steps=1),
    four=dict(steps=4),
)
def an_update_sends_the_gradients_once_and_one_small_message(job, steps):
    s = job.stoke(loss=F.mse_loss, grad_accum_steps=steps, grad_clip=ClipGradNormConfig(1.0))
    sent = one_steady_update(job, s).sent
    messages = [tensor for tensor in sent if tensor.dtype == torch.float64]
    assert len(messages) == (job.world > 1)
    assert all(tensor.is_cpu and tensor.numel() < 20 for tensor in messages)
    # Horovod's go by its own transport, and are counted in its options' case.
    gradients = sum(tensor.numel() for tensor in sent if tensor.dtype != torch.float64)
    assert gradients == (0 if s.is_horovod else s.num_model_parameters)


# DeepSpeed's own step reads its norm.
@case(
    applies=lambda backend: backend.library != "deepspeed",
    fp32=dict(precision="fp32", skip_nonfinite=False),
    bf16=dict(precision="bf16", skip_nonfinite=False),
    checking=dict(precision="fp32", skip_nonfinite=True),
)
def a_step_waits_for_the_device_only_to_check_it(job, **options):
    s = job.stoke(loss=F.mse_loss, grad_accum_steps=2, grad_clip=ClipGradNormConfig(1.0), **options)
    # On the CPU too, take the branches that an accelerator takes.
    replace(transfers, "is_read_without_a_wait", lambda tensor: False, job)
    reads = one_steady_update(job, s).counts["aten._local_scalar_dense.default"]
    assert reads == options["skip_nonfinite"]


@case(
    applies=lambda backend: backend.compiles,
    plain=dict(),
    bf16_checkpointed=dict(precision="bf16", activation_checkpointing=True),
)
def compiling_breaks_no_graph_and_happens_once(job, **options):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    options |= {"compile": {"backend": counter, "fullgraph": True}, "grad_accum_steps": 2}
    s, model, windows = job.stoke(**options), job.model(), job.windows([2, 2, 1, 2])
    job.train(s, windows)
    job.plain(model, windows, optimizer=sgd)
    assert counter.frame_count == 1
    tolerance = 0.02 if "precision" in options else 1e-5
    expected = {key: value.cpu() for key, value in model.state_dict().items()}
    torch.testing.assert_close(dict(job.weights(s)), expected, atol=tolerance, rtol=0)
