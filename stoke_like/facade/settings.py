"""What a `Stoke` was set up with, as read-only properties."""

from stoke_like import configs
from stoke_like.status import StokeStatus


class Settings:
    """Each `*_config` is the one in effect, or None while its feature is off."""

    _status: StokeStatus

    @property
    def status(self) -> StokeStatus:
        return self._status

    @property
    def backend(self) -> str:
        return self._status.backend

    @property
    def precision(self) -> str:
        return self._status.precision

    @property
    def batch_size(self) -> int:
        return self._status.batch_size

    @property
    def grad_accum(self) -> int:
        return self._status.grad_accum

    @property
    def effective_batch_size(self) -> int:
        return self._status.effective_batch_size

    @property
    def grad_clip(self) -> configs.ClipGradConfig | configs.ClipGradNormConfig | None:
        return self._status.grad_clip

    @property
    def gpu(self) -> bool:
        return self._status.gpu

    @property
    def cuda(self) -> bool:
        return self._status.cuda

    @property
    def nccl(self) -> bool:
        return self._status.nccl

    @property
    def fp16(self) -> str | None:
        return self._status.fp16

    @property
    def distributed(self) -> str | None:
        return self._status.distributed

    @property
    def is_amp(self) -> bool:
        return self._status.is_fp16_amp

    @property
    def is_apex(self) -> bool:
        return self._status.is_fp16_apex

    @property
    def is_ddp(self) -> bool:
        return self._status.is_distributed_ddp

    @property
    def is_horovod(self) -> bool:
        return self._status.is_distributed_horovod

    @property
    def is_deepspeed(self) -> bool:
        return self._status.is_distributed_deepspeed

    @property
    def oss(self) -> bool:
        return self._status.oss

    @property
    def sharded(self) -> bool:
        return self._status.sharded

    @property
    def fully_sharded(self) -> bool:
        return self._status.fully_sharded

    @property
    def amp_config(self) -> configs.AMPConfig | None:
        return self._status.amp_config if self.is_amp else None

    @property
    def apex_config(self) -> configs.ApexConfig | None:
        return self._status.apex_config if self.is_apex else None

    @property
    def ddp_config(self) -> configs.DDPConfig | None:
        return self._status.ddp_config if self.is_ddp else None

    @property
    def deepspeed_config(self) -> configs.DeepspeedConfig | None:
        return self._status.deepspeed_config if self.is_deepspeed else None

    @property
    def horovod_config(self) -> configs.HorovodConfig | None:
        return self._status.horovod_config if self.is_horovod else None

    @property
    def oss_config(self) -> configs.FairscaleOSSConfig | None:
        return self._status.oss_config if self.oss else None

    @property
    def sddp_config(self) -> configs.FairscaleSDDPConfig | None:
        return self._status.sddp_config if self.sharded else None

    @property
    def fsdp_config(self) -> configs.FairscaleFSDPConfig | None:
        return self._status.fsdp_config if self.fully_sharded else None
