"""The config classes, a module per library. None of them imports its library."""

import lazy_loader

from stoke_like.configs.apex import ApexConfig
from stoke_like.configs.checks import ConfigError
from stoke_like.configs.deepspeed import (
    DeepspeedActivationCheckpointingConfig,
    DeepspeedAIOConfig,
    DeepspeedConfig,
    DeepspeedFlopsConfig,
    DeepspeedFP16Config,
    DeepspeedPLDConfig,
    DeepspeedTensorboardConfig,
)
from stoke_like.configs.deepspeed_zero import (
    DeepspeedLeafModuleConfig,
    DeepspeedOffloadOptimizerConfig,
    DeepspeedOffloadParamConfig,
    DeepspeedZeROConfig,
)
from stoke_like.configs.enums import (
    BackendOptions,
    DistributedOptions,
    FP16Options,
    HorovodOps,
    OffloadDevice,
    ParamNormalize,
)
from stoke_like.configs.fairscale import (
    FairscaleFSDPConfig,
    FairscaleOSSConfig,
    FairscaleSDDPConfig,
)
from stoke_like.configs.horovod import HorovodConfig
from stoke_like.configs.tensor_parallel import TensorParallelConfig
from stoke_like.configs.torch_native import (
    AMPConfig,
    ClipGradConfig,
    ClipGradNormConfig,
    DDPConfig,
    FSDP2Config,
    StokeOptimizer,
)

__all__ = [
    "AMPConfig",
    "ApexConfig",
    "BackendOptions",
    "ClipGradConfig",
    "ClipGradNormConfig",
    "ConfigError",
    "DDPConfig",
    "DeepspeedAIOConfig",
    "DeepspeedActivationCheckpointingConfig",
    "DeepspeedConfig",
    "DeepspeedFP16Config",
    "DeepspeedFlopsConfig",
    "DeepspeedLeafModuleConfig",
    "DeepspeedOffloadOptimizerConfig",
    "DeepspeedOffloadParamConfig",
    "DeepspeedPLDConfig",
    "DeepspeedTensorboardConfig",
    "DeepspeedZeROConfig",
    "DistributedOptions",
    "FP16Options",
    "FSDP2Config",
    "FairscaleFSDPConfig",
    "FairscaleOSSConfig",
    "FairscaleSDDPConfig",
    "HorovodConfig",
    "HorovodOps",
    "OffloadDevice",
    "ParamNormalize",
    "StokeOptimizer",
    "TensorParallelConfig",
]

# `stoke_like.configs.files` is reached without an import of its own.
__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["files"])
