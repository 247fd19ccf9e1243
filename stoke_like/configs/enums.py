"""Stoke's enums. Wherever one is expected, its string does as well."""

from enum import Enum


class DistributedOptions(Enum):
    """Values of `distributed`."""

    horovod = "horovod"
    ddp = "ddp"
    deepspeed = "deepspeed"


class FP16Options(Enum):
    """Values of `fp16`."""

    apex_O1 = "apex_O1"
    apex_O2 = "apex_O2"
    amp = "amp"
    deepspeed = "deepspeed"


class BackendOptions(Enum):
    """Kinds of process group."""

    nccl = "nccl"
    mpi = "mpi"
    gloo = "gloo"


class HorovodOps(Enum):
    """How Horovod combines the ranks' gradients."""

    Average = "Average"
    Sum = "Sum"
    Adasum = "Adasum"


class OffloadDevice(Enum):
    """Where DeepSpeed keeps what it offloads."""

    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class ParamNormalize(Enum):
    """Units for printing a parameter count."""

    THOUSAND = 1e3
    MILLION = 1e6
    BILLION = 1e9
    TRILLION = 1e12
