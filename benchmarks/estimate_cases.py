"""Models with their batches, and a run's measured peak beside its estimate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from common import GPT, VOCABULARY
from peak import measured_peak
from torch import Tensor, nn

from stoke_like import FSDP2Config, Stoke
from stoke_like.memory.candidate import Candidate
from stoke_like.memory.estimator import Estimator
from stoke_like.runtime.nests import map_tensors
from stoke_like.training.optimizer import build_optimizer


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    #: From a number of samples to the model's arguments, and the labels if it does not take them.
    batch: Callable[[int], tuple[Any, Tensor | None]]


def gpt(width: int, depth: int, length: int) -> Workload:
    def batch(size: int) -> tuple[Any, Tensor]:
        text = torch.randint(VOCABULARY, (size, length))
        return (text,), text.flatten().clone()

    return Workload(lambda: GPT(width, depth), batch)


def llama(width: int, depth: int, length: int, vocabulary: int = 2048, **more: Any) -> Workload:
    def build() -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": vocabulary}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(num_hidden_layers=depth, use_cache=False, **sizes, **heads, **more)
        return LlamaForCausalLM(config)

    def batch(size: int) -> tuple[Any, None]:
        text = torch.randint(vocabulary, (size, length))
        return {
            "input_ids": text,
            "attention_mask": torch.ones_like(text),
            "labels": text + 0,
        }, None

    return Workload(build, batch)


def encoder(width: int, depth: int, length: int) -> Workload:
    def build() -> nn.Module:
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, batch_first=True)
        layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        return nn.Sequential(layers, nn.Flatten(), nn.Linear(length * width, 4))

    return Workload(build, lambda n: ((torch.randn(n, length, width),), torch.randint(4, (n,))))


def cnn(width: int, depth: int, side: int) -> Workload:
    def stage(inputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True))

    def build() -> nn.Module:
        stages = [stage(width if index else 3) for index in range(depth)]
        return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))

    return Workload(build, lambda n: ((torch.randn(n, 3, side, side),), torch.randint(10, (n,))))


OPTIMIZERS: dict[str, Any] = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 1e-3),
    "adamw": lambda model: torch.optim.AdamW(model.parameters()),
    "foreach": lambda model: torch.optim.AdamW(model.parameters(), foreach=True),
    "fused": {"optimizer": torch.optim.AdamW},
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
}


def estimator_of(workload: Workload, optimizer: str, device: torch.device) -> Estimator:
    """The example batch has two samples, whatever the candidate's has."""
    with torch.device("meta"):
        model = workload.build()
    built = build_optimizer(OPTIMIZERS[optimizer], model)
    return Estimator(model, built, workload.batch(2)[0], device)


def measure(workload: Workload, optimizer: str, candidate: Candidate, device: torch.device) -> int:
    """The largest peak of any rank. All ranks call it together."""
    runs: list[Stoke] = []

    def prepare() -> Callable[[], None]:
        torch.manual_seed(0)
        s = Stoke(
            workload.build(),
            OPTIMIZERS[optimizer],
            F.cross_entropy,
            candidate.batch_size,
            candidate.grad_accum,
            backend=candidate.backend,
            precision=candidate.precision,
            activation_checkpointing=candidate.checkpointing,
            chunked_loss=candidate.chunked_loss,
            tensor_parallel=candidate.tensor,
            context_parallel=candidate.context,
            configs=[FSDP2Config(keep=candidate.keep)] if candidate.backend == "fsdp2" else None,
            gpu=device.type == "cuda",
            verbose=False,
        )
        runs.append(s)
        torch.manual_seed(0)
        inputs, labels = map_tensors(lambda t: t.to(s.device), workload.batch(candidate.batch_size))

        def micro_batch() -> None:
            output = s.model(**inputs) if labels is None else s.model(*inputs)
            s.backward(output.loss if labels is None else s.loss(output, labels))
            s.step()

        return lambda: [micro_batch() for _ in range(candidate.grad_accum)]

    peak = measured_peak(prepare, device)
    with runs.pop() as s:
        return int(s.all_reduce(peak, "max"))
