"""Modules that the user has compiled: by `torch.compile`, of them or their forward, or `compile()`.

Each way traces the hooks of the layers inside, through which a backend gathers parameters. The
private parts of torch that are read here are known for torch 2.11 to 2.14.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from stoke_like.runtime.patching import replace

#: Compiles a function with the options that the user chose.
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def is_compile_wrapper(layer: nn.Module) -> bool:
    """Whether `torch.compile` made this around a module. Its class takes a second to import."""
    return "dynamo_ctx" in vars(layer) and "_orig_mod" in layer._modules


def unwrapped(layer: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, or else `layer` itself."""
    return unwrapped(layer.get_submodule("_orig_mod")) if is_compile_wrapper(layer) else layer


def suspend_compilation(module: nn.Module, undo: ExitStack) -> dict[str, Compiler]:
    """Let all compiled modules in `module` run eagerly. Returns their compilers by their names."""
    compilers: dict[str, Compiler] = {}
    for name, layer in module.named_modules():
        if (compiler := suspend_compiled_call(layer, undo)) is not None:
            compilers[name] = compiler
        holder = _holder_of_forward(layer)
        attribute = "forward" if holder is layer else "__wrapped__"
        forward = getattr(holder, attribute)
        if _is_compiled(forward):
            compilers[name] = _compiler_of(forward)
            replace(holder, attribute, _uncompiled(layer, forward), undo)
    return compilers


def suspend_compiled_call(layer: nn.Module, undo: ExitStack) -> Compiler | None:
    """Undo `layer.compile()`, which traces the layer's own hooks too, and return its compiler."""
    call = vars(layer).get("_compiled_call_impl")
    if call is None:
        return None
    replace(layer, "_compiled_call_impl", None, undo)
    return _compiler_of(call)


def _holder_of_forward(layer: nn.Module) -> Any:
    """The layer, or our activation checkpointing if that has taken the layer's forward."""
    forward = vars(layer).get("forward")
    is_ours = not inspect.isroutine(forward) and "__wrapped__" in getattr(forward, "__dict__", ())
    return forward if is_ours else layer


def _is_compiled(function: Any) -> bool:
    # By its code, since decorators copy a function's name and attributes.
    return getattr(getattr(function, "__code__", None), "co_name", "") == "compile_wrapper"


def _uncompiled(layer: nn.Module, forward: Any) -> Any:
    if is_compile_wrapper(layer):
        return layer.get_submodule("_orig_mod").__call__
    original = forward._torchdynamo_orig_callable
    return original.__get__(layer) if inspect.ismethod(forward) else original


def _compiler_of(compiled: Any) -> Compiler:
    """The context that compiled this function, which only its closure remembers."""
    if not _is_compiled(compiled):
        return lambda function: function
    compiler: Compiler = inspect.getclosurevars(compiled).nonlocals["self"]
    return compiler


def uncompiled_name(name: str) -> str:
    """A parameter's name or a state-dict key, without what `torch.compile`'s wrappers add to it."""
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
