"""One training loop for every PyTorch backend: change the flag, not the result."""

from stoke_like import init
from stoke_like.checkpoint.downloads import local_path
from stoke_like.configs import (
    AMPConfig,
    ApexConfig,
    BackendOptions,
    ClipGradConfig,
    ClipGradNormConfig,
    DDPConfig,
    DeepspeedActivationCheckpointingConfig,
    DeepspeedAIOConfig,
    DeepspeedConfig,
    DeepspeedFlopsConfig,
    DeepspeedFP16Config,
    DeepspeedLeafModuleConfig,
    DeepspeedOffloadOptimizerConfig,
    DeepspeedOffloadParamConfig,
    DeepspeedPLDConfig,
    DeepspeedTensorboardConfig,
    DeepspeedZeROConfig,
    DistributedOptions,
    FairscaleFSDPConfig,
    FairscaleOSSConfig,
    FairscaleSDDPConfig,
    FP16Options,
    FSDP2Config,
    HorovodConfig,
    HorovodOps,
    OffloadDevice,
    ParamNormalize,
    StokeOptimizer,
)
from stoke_like.configs.files import load_config
from stoke_like.data import BucketedDistributedSampler
from stoke_like.errors import CheckpointError, StokeError, StokeWarning
from stoke_like.notebook import launch
from stoke_like.status import StatusError, StokeStatus
from stoke_like.stoke import Stoke
from stoke_like.training.window import StepResult
from stoke_like.utils import count_parameters, format_count, format_duration, seed_everything

__version__ = "0.1.0"

__all__ = [
    "AMPConfig",
    "ApexConfig",
    "BackendOptions",
    "BucketedDistributedSampler",
    "CheckpointError",
    "ClipGradConfig",
    "ClipGradNormConfig",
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
    "StatusError",
    "StepResult",
    "Stoke",
    "StokeError",
    "StokeOptimizer",
    "StokeStatus",
    "StokeWarning",
    "count_parameters",
    "format_count",
    "format_duration",
    "init",
    "launch",
    "load_config",
    "local_path",
    "seed_everything",
]
