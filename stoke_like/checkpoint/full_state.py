"""The model's whole state dict, put together on rank 0."""

import copy
from typing import Any

from torch import Tensor

from stoke_like.checkpoint.model_state import Computed, ModelState, OfBuffer, OfParameter
from stoke_like.model.state_keys import StateKeys
from stoke_like.parallel.parameters import ParameterTable


def full_state_dict(
    table: ParameterTable, keys: StateKeys, *, trainable_only: bool, is_main: bool
) -> dict[str, Any]:
    """What the model's `state_dict()` holds, on rank 0's CPU. The other ranks get an empty dict."""
    doing = "The model's state_dict()"
    own = ModelState(table, keys, doing, trainable_only=trainable_only, spread=False)
    listed = [entry.name for entry in own.entries.values() if isinstance(entry, OfParameter)]
    names = keys.mesh.world.broadcast(list(dict.fromkeys(listed)))
    whole = table.gather_on_main([table[name] for name in names])
    state = keys.new_state_dict(own.metadata)
    for key, entry in own.entries.items() if is_main else ():
        if isinstance(entry, OfParameter):
            state[key] = whole[entry.name]
        elif isinstance(entry, Computed):
            state[key] = own.computed[key]
        elif trainable_only:
            continue
        elif isinstance(entry, OfBuffer):
            state[key] = own.buffer(entry.path)
        elif isinstance(entry, Tensor):
            state[key] = entry.detach().cpu().clone()
        else:
            state[key] = copy.deepcopy(entry)
    return state
