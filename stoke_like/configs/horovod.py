"""The config of the Horovod backend."""

import attrs

from stoke_like.configs.checks import one_of, positive
from stoke_like.configs.enums import HorovodOps
from stoke_like.configs.fields import Config, flag, setting


@attrs.define
class HorovodConfig(Config):
    """Horovod's all-reduce. Compression, Sum and Adasum change the result, by their nature."""

    compression: bool = flag(False)
    convert_to_sync_batch_norm: bool = flag(False)
    gradient_predivide_factor: float = setting(positive, 1.0)
    op: str = setting(one_of(HorovodOps), "Average")
    use_fork_server: bool = flag(False)
