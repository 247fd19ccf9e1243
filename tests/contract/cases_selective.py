"""`activation_checkpointing="selective"` beside each backend, the cuts and the compiler."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from contract import cases_costs
from contract.language_models import compare_on_text, language_model
from contract.models import INPUTS, OUTPUTS
from contract.registry import ANY_BACKEND, case, only
from contract.sequence_models import unpadded

WIDTH = 8
SELECTIVE = {"activation_checkpointing": "selective"}


class Attending(nn.Module):
    """Each sample is one sequence of two positions."""

    def __init__(self, breaks_graph):
        super().__init__()
        self.breaks_graph, self.norm = breaks_graph, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(len(x), 3, 1, 2, -1).unbind(1)
        attended = F.scaled_dot_product_attention(q, k, v).flatten(1)
        if self.breaks_graph:
            torch._dynamo.graph_break()
        return x + F.dropout(self.out(attended).relu_(), 0.3).tanh()


class Around(nn.Module):
    def __init__(self, breaks_graph=False):
        super().__init__()
        self.embed, self.head = nn.Linear(INPUTS, WIDTH), nn.Linear(WIDTH, OUTPUTS)
        self.blocks = nn.Sequential(Attending(breaks_graph), Attending(breaks_graph))

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


class Operations(cases_costs.Operations):
    supports_higher_order_operators = True


def products_in(operations):
    return sum(n for name, n in operations.counts.items() if "mm." in name or "attention" in name)


@case(fp32={}, cuda=True)
@case(applies=lambda b: b.stage == 3 or ANY_BACKEND(b), bf16={"precision": "bf16"})
def selective_checkpoints_change_no_bit_and_repeat_no_product(job, **options):
    ends, products, norms = [], [], []
    for how in (False, "selective"):
        s = job.stoke(job.model(Around), activation_checkpointing=how, seed=1, **options)
        with Operations() as operations:
            job.train(s, job.windows([1, 1]))
        ends.append(dict(job.weights(s)))
        products.append(products_in(operations))
        norms.append(operations.counts["aten.native_layer_norm.default"])
        s.close()
    torch.testing.assert_close(*ends, atol=0, rtol=0)
    assert products[0] == products[1] > 0
    assert norms[1] == 2 * norms[0] > 0


# A graph that recomputes dropout needs CUDA's own generators, which the simulated device lacks.
@case(applies=only("single", "fsdp2"), devices=("cpu", "gpu"), whole={"breaks_graph": False})
@case(applies=only("single"), devices=("cpu", "gpu"), broken={"breaks_graph": True})
def selective_checkpoints_under_the_compiler(job, breaks_graph):
    ends, products = [], []
    for how in (False, "selective"):
        torch._dynamo.reset()
        model = job.model(partial(Around, breaks_graph=breaks_graph))
        options = {"backend": "aot_eager", "fullgraph": not breaks_graph}
        s = job.stoke(model, activation_checkpointing=how, seed=1, compile=options)
        job.train(s, job.windows([1]))
        loss = s.model(job.samples(4)[0]).square().mean()
        with Operations() as operations:
            s.backward(loss)
        s.step()
        ends.append(dict(job.weights(s)))
        products.append(products_in(operations))
        s.close()
    torch.testing.assert_close(*ends, atol=1e-6, rtol=0)
    assert products[0] == products[1] > 0


@case(applies=only("single", "fsdp2", "deepspeed-zero3"))
def selective_checkpoints_in_a_language_model_with_a_cache(job):
    compare_on_text(job, partial(language_model, use_cache=True), **SELECTIVE)


@case(meshes=("tensor2_context2",), quickly_on=("fsdp2",))
def selective_checkpoints_under_both_cuts(job):
    s = compare_on_text(job, batch=unpadded, **SELECTIVE)
    plain = job.stoke(job.model(language_model), batch_size_per_device=2)
    batch, products = {key: value.to(job.device) for key, value in unpadded(0).items()}, []
    for each in (s, plain):
        loss = each.model(**batch).loss
        with Operations() as operations:
            each.backward(loss)
        products.append(products_in(operations))
    assert products[0] == products[1] > 0
