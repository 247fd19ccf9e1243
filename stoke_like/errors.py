"""The error and the warning that a running Stoke raises."""


class StokeError(RuntimeError):
    """Training cannot go on and be right. The message gives the cause and the way out."""


class StokeWarning(UserWarning):
    """Training goes on, but not quite as it was asked for."""


class CheckpointError(StokeError, OSError):
    """A checkpoint could not be written or read. It is raised on all ranks."""
