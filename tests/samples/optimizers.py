"""Optimizers that need whole matrices, that wrap another, or that keep state in odd places."""

import importlib
import sys
import types
from pathlib import Path

import torch
from torch.optim import Optimizer


def timm_optimizer(module, name):
    """A class of `timm.optim`, imported without the rest of timm, which needs torchvision."""
    if "timm" not in sys.modules:
        for package in ("timm", "timm.optim"):
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [str(Path(sys.prefix, "timm", *package.split(".")))]
    return getattr(importlib.import_module(f"timm.optim.{module}"), name)


def matrices(model):
    return [p for p in model.parameters() if p.ndim == 2]


def vectors(model):
    return [p for p in model.parameters() if p.ndim != 2]


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-6)


def muon_and_adamw(model):
    return [torch.optim.Muon(matrices(model), lr=0.02), adamw(vectors(model))]


class PreciseMuon(Optimizer):
    """Muon's idea in fp32, and SGD with momentum for the groups that have `orthogonal=False`."""

    def __init__(self, params, lr=0.02):
        super().__init__(params, {"lr": lr, "orthogonal": True})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                x = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.3)
                if group["orthogonal"]:
                    x = x / x.norm().clamp(min=1e-7)
                    for _ in range(4):
                        x = 1.5 * x - 0.5 * x @ x.mT @ x
                p.sub_(x, alpha=group["lr"])


def precise_muon_and_adamw(model):
    return [PreciseMuon(matrices(model)), adamw(vectors(model))]


def muon_with_an_elementwise_group(model):
    return PreciseMuon(
        [{"params": matrices(model)}, {"params": vectors(model), "orthogonal": False}]
    )


class Around(Optimizer):
    """Lookahead, with a state dict that nests the inner optimizer's."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {**inner.defaults, "taken": 0})
        self.inner, self.param_groups = inner, inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for group in self.param_groups:
            group["taken"] += 1
            for p in group["params"] if group["taken"] % 2 == 0 else ():
                slow = self.state[p].setdefault("slow", p.detach().clone())
                p.copy_(slow.lerp_(p, 0.5))

    def state_dict(self):
        return {"outer": super().state_dict(), "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["outer"])
        self.inner.load_state_dict(state["inner"])
        self.param_groups = self.inner.param_groups


class Attributes(Optimizer):
    """Keeps a counter and a list of momenta outside `state`, and saves them by its own code."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.count = 0
        self.momenta = [torch.zeros_like(p) for p in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.count += 1
        for p, momentum in zip(self.param_groups[0]["params"], self.momenta, strict=True):
            p.sub_(momentum.lerp_(p.grad, 0.5), alpha=self.param_groups[0]["lr"] / self.count)

    def state_dict(self):
        return super().state_dict() | {"count": self.count, "momenta": self.momenta}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count, self.momenta = state["count"], list(state["momenta"])


class Histories(Optimizer):
    """State of other shapes than the parameter's: a list of past gradients, and a nested dict."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["past"] = [*state.get("past", [])[-2:], p.grad.clone()]
            total = state.get("nested", {"sum": 0})["sum"] + p.grad.square()
            state["nested"] = {"sum": total}
            p.sub_(sum(state["past"]) / (1 + total), alpha=self.param_groups[0]["lr"])


def with_converting_hooks(model):
    """AdamW, whose state dict has the first moment doubled, in float64, under another name."""

    def renamed(old, new, convert):
        def hook(optimizer, state_dict):
            state = {
                index: {k: v for k, v in own.items() if k != old} | {new: convert(own[old])}
                for index, own in state_dict["state"].items()
            }
            return state_dict | {"state": state}

        return hook

    optimizer = adamw(model.parameters())
    optimizer.register_state_dict_post_hook(renamed("exp_avg", "m", lambda x: 2 * x.double()))
    optimizer.register_load_state_dict_pre_hook(renamed("m", "exp_avg", lambda x: x.float() / 2))
    return optimizer


class Ruled(Optimizer):
    """SGD along `rule(parameter, state)`. It assigns to `.data`, as older research code does."""

    def __init__(self, params, rule):
        super().__init__(params, {"lr": 0.05})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                p.data = p.data - group["lr"] * self.rule(p, state)


def by_an_attribute(model):
    model.head.weight.speed = (3.0,)
    return Ruled(model.parameters(), lambda p, _: p.grad * getattr(p, "speed", (1.0,))[0])


class Batched(Optimizer):
    """Normalized SGD by batched kernels, which take no empty list."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            gradients = [p.grad for p in group["params"]]
            group["taken"] = group.get("taken", 0) + 1
            self.state[group["params"][0]]["last"] = gradients[0].clone()
            directions = torch._foreach_div(gradients, torch._foreach_norm(gradients))
            torch._foreach_sub_(group["params"], directions, alpha=group["lr"] / group["taken"])


def with_a_group_of_one(model):
    others = [(n, p) for n, p in model.named_parameters() if p is not model.head.weight]
    return Batched([{"params": [("head", model.head.weight)], "lr": 0.1}, {"params": others}])


def preconditioned(model):
    """Shampoo's idea, with state of another shape that is there before the first step."""

    def rule(p, state):
        rows = p.grad.reshape(len(p), -1)
        return torch.linalg.solve(state["left"].add_(rows @ rows.T), rows).view_as(p)

    optimizer = Ruled(model.parameters(), rule)
    for p in model.parameters():
        optimizer.state[p]["left"] = torch.eye(len(p), device=p.device)
    return optimizer


class WithoutGradients(PreciseMuon):
    """Takes a missing gradient for zeros, as the original Muon does."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
        super().step()
