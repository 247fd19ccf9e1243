"""Each of the zoo's models from transformers, read from its folder and written to another."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from stoke_like import Stoke, from_pretrained
from stoke_like.pretrained.pending import is_pending
from zoo import from_transformers


def same(ours, theirs):
    assert_close(dict(ours), dict(theirs), atol=0, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", from_transformers.ARCHITECTURES)
def test_a_folder_is_read_and_written_as_transformers_does(name, tmp_path):
    build = from_transformers.ARCHITECTURES[name].build
    (saved := build()).save_pretrained(base := tmp_path / "base")
    theirs, ours = type(saved).from_pretrained(base), from_pretrained(type(saved), base)
    # transformers itself reads a few small ones, such as the bias of a tied head.
    assert sum(not is_pending(parameter) for parameter in ours.parameters()) <= 2
    theirs.save_pretrained(tmp_path / "theirs")

    def stoke(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return Stoke(model, optimizer, batch_size_per_device=1, verbose=False)

    with stoke(ours) as s:
        same(s.full_state_dict(), theirs.state_dict())
        same(ours.named_buffers(), theirs.named_buffers())
        s.save_pretrained(tmp_path / "ours")
    same(*(load_file(tmp_path / whose / "model.safetensors") for whose in ("ours", "theirs")))
    with stoke(build()) as s:
        # What a model declares that its files need not have stays as it is.
        kept = {key: s.full_state_dict()[key] for key in saved._keys_to_ignore_on_save or ()}
        s.load(base)
        same(s.full_state_dict(), theirs.state_dict() | kept)
