"""Warning of a script's hooks that see only one rank's features.

They cannot be given whole tensors: a hook that only rank 0 has would wait for the others.
"""

from typing import Any

from stoke_like.cutting.tensor.plan import Block
from stoke_like.cutting.tensor.styles import Kind
from stoke_like.runtime.warning import warn_the_script

_LIBRARIES = ("stoke_like.", "deepspeed.", "torch.", "transformers.", "peft.")


class HookWatch:
    """Looks for hooks between a block's column-wise layers and its row-wise ones."""

    def __init__(self, block: Block) -> None:
        kinds = {layer.module: layer.kind for layer in block.layers if layer.key is None}
        self._tables: list[tuple[str, dict[int, Any]]] = []
        for name, layer in block.module.named_modules(prefix=block.name):
            is_activation = not (layer._modules or layer._parameters)
            kind = kinds.get(layer, Kind.SUMMED if is_activation else None)
            if kind in (Kind.COLUMNS, Kind.SUMMED):
                self._tables += [(name, layer._forward_hooks), (name, layer._backward_pre_hooks)]
            if kind in (Kind.ROWS, Kind.SUMMED):
                self._tables.append((name, layer._forward_pre_hooks))
            if kind is not None:
                self._tables.append((name, layer._backward_hooks))

    def look(self) -> None:
        """Warn of the first such hook, once."""
        for name, table in self._tables:
            if table and not all(map(_is_a_librarys, table.values())):
                self._tables = []
                warn_the_script(
                    f"Layer {name!r} has a hook, and is in a block that tensor_parallel cuts. "
                    f"Between a 'colwise' and a 'rowwise' layer a hook sees only this rank's "
                    f"features. Hook the block itself, or give its layers the styles "
                    f"'colwise_gather_output' and 'rowwise_split_input'."
                )
                return


def _is_a_librarys(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_LIBRARIES)
