# The package's exports. Type checkers read this file, and so does `__init__.py` at run time.

from . import init as init
from .checkpoint.downloads import local_path as local_path
from .config_files import load_config as load_config
from .configs import AMPConfig as AMPConfig
from .configs import ApexConfig as ApexConfig
from .configs import BackendOptions as BackendOptions
from .configs import ClipGradConfig as ClipGradConfig
from .configs import ClipGradNormConfig as ClipGradNormConfig
from .configs import DDPConfig as DDPConfig
from .configs import (
    DeepspeedActivationCheckpointingConfig as DeepspeedActivationCheckpointingConfig,
)
from .configs import DeepspeedAIOConfig as DeepspeedAIOConfig
from .configs import DeepspeedConfig as DeepspeedConfig
from .configs import DeepspeedFlopsConfig as DeepspeedFlopsConfig
from .configs import DeepspeedFP16Config as DeepspeedFP16Config
from .configs import DeepspeedLeafModuleConfig as DeepspeedLeafModuleConfig
from .configs import DeepspeedOffloadOptimizerConfig as DeepspeedOffloadOptimizerConfig
from .configs import DeepspeedOffloadParamConfig as DeepspeedOffloadParamConfig
from .configs import DeepspeedPLDConfig as DeepspeedPLDConfig
from .configs import DeepspeedTensorboardConfig as DeepspeedTensorboardConfig
from .configs import DeepspeedZeROConfig as DeepspeedZeROConfig
from .configs import DistributedOptions as DistributedOptions
from .configs import FairscaleFSDPConfig as FairscaleFSDPConfig
from .configs import FairscaleOSSConfig as FairscaleOSSConfig
from .configs import FairscaleSDDPConfig as FairscaleSDDPConfig
from .configs import FP16Options as FP16Options
from .configs import FSDP2Config as FSDP2Config
from .configs import HorovodConfig as HorovodConfig
from .configs import HorovodOps as HorovodOps
from .configs import OffloadDevice as OffloadDevice
from .configs import ParamNormalize as ParamNormalize
from .configs import StokeOptimizer as StokeOptimizer
from .configs import TensorParallelConfig as TensorParallelConfig
from .data import BucketedDistributedSampler as BucketedDistributedSampler
from .errors import CheckpointError as CheckpointError
from .errors import StokeError as StokeError
from .errors import StokeWarning as StokeWarning
from .monitoring.sinks import LogSink as LogSink
from .notebook import launch as launch
from .pretrained.loading import from_pretrained as from_pretrained
from .status import StatusError as StatusError
from .status import StokeStatus as StokeStatus
from .stoke import Stoke as Stoke
from .training.update import StepResult as StepResult
from .utils import count_parameters as count_parameters
from .utils import format_count as format_count
from .utils import format_duration as format_duration
from .utils import seed_everything as seed_everything

__version__: str
