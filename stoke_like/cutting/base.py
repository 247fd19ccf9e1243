"""What the rest of a run knows of a cut."""

import contextlib
from collections.abc import Iterator


class Cut:
    """A way in which some ranks share the work of one forward, and so communicate within it."""

    #: False while the model computes as if it were not cut.
    is_active = True

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """A context in which the model's code is plain, and does not communicate.

        Where parameters are cut, the caller gives the layers whole ones for that long.
        """
        before, self.is_active = self.is_active, False
        try:
            yield
        finally:
            self.is_active = before
