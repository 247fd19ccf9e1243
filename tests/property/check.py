"""Running a draw's legs on their ranks, and comparing what they have seen with plain torch."""

import contextlib

import torch
from contract.job import TOLERANCE
from harness.ranks import forked, torchrun_variables
from zoo.test_zoo import LIBRARY_MODULES

from property import on_stoke
from property.in_plain_torch import PlainRun
from stoke_like.status import BACKENDS


class Checker(contextlib.ExitStack):
    """Keeps ranks from one draw to the next, and ends them when it is left."""

    def __init__(self):
        super().__init__()
        self._ranks = {}

    def check(self, draw, folder):
        """Fail unless each rank sees what plain torch sees."""
        expected, labels = PlainRun(draw).run(), set()
        for number, leg in enumerate(draw.legs):
            if leg.backend == "single":
                results = [on_stoke.run_leg(draw, number, folder)]
            else:
                results = self._ranks_for(leg).call(on_stoke.run_leg, draw, number, folder)
            for rank, seen in enumerate(results):
                assert list(seen) == list(results[0]), "The ranks have updated at different steps."
                for label, value in seen.items():
                    assert label in expected, f"Plain torch has nothing for {label}."
                    _compare(value, expected[label], f"On rank {rank} of {leg!r}, {label} differs.")
            labels |= results[0].keys()
        assert labels == expected.keys(), f"The run lacks {expected.keys() - labels}."

    def _ranks_for(self, leg):
        library = BACKENDS[leg.backend].library
        key = library if library in ("deepspeed", "horovod") else None, leg.world
        if key not in self._ranks:
            variables = {"TORCH_EXTENSIONS_DIR": "{folder}/extensions"}
            modules = LIBRARY_MODULES[key[0]] + ([] if key[0] else LIBRARY_MODULES["fairscale"])
            ranks = forked(
                leg.world,
                imports=["property.on_stoke", *modules],
                # DeepSpeed patches torch when it is imported, so its ranks have their own parent.
                at_import={"DS_ACCELERATOR": "cpu"} if library == "deepspeed" else {},
                variables=[own | variables for own in torchrun_variables(leg.world)],
                set_up=on_stoke.keep_the_group,
            )
            self._ranks[key] = self.enter_context(ranks)
        return self._ranks[key]


def _compare(got, expected, message):
    """Weights must agree within the tolerance. A norm or an output may be large, and scales it."""
    relative = 0 if isinstance(expected, dict) else TOLERANCE
    torch.testing.assert_close(
        got, expected, atol=TOLERANCE, rtol=relative, msg=lambda text: f"{message} {text}"
    )
