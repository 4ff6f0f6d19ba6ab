"""Asks transformers how it holds a checkpoint, for adapters that do not fit the stored names."""

from collections.abc import Callable, Sequence

from weightlib.checkpoint import Checkpoint
from weightlib.conversions.origins import Origins
from weightlib.conversions.transformers_models import NoModel, empty_model
from weightlib.errors import WeightlibError
from weightlib.lazy.tensor import Shape
from weightlib.lora.open_adapter import OpenAdapter
from weightlib.planner.planner import Planner


def restate_adapters(
    adapters: Sequence[OpenAdapter], checkpoint: Checkpoint, bind_base: Callable[[], Planner], refusal: WeightlibError
) -> bool:
    """Whether any was restated, so that they are worth matching again. `refusal` is that of the first attempt."""
    misfits = [adapter for adapter in adapters if adapter.may_need_restating]
    if not misfits or checkpoint.config is None:
        return False
    base = bind_base()
    if base.problems:
        return False
    try:
        origins = Origins(empty_model(checkpoint.config), _weight_shapes(base))
    except NoModel as why:
        raise type(refusal)(
            *refusal.problems,
            f"{misfits[0].name} may have the names that transformers gives these tensors as it loads them, "
            f"but only its conversion tables can tell, and {why}",
        ) from None
    for adapter in misfits:
        adapter.restate(origins)
    return True


def _weight_shapes(base: Planner) -> dict[str, Shape]:
    """The stored tensors' shapes, and those that packed weights would have if they were stored as floats."""
    shapes = {name: tensor.shape for name, tensor in base.checkpoint.tensors.items()}
    if base.quant is not None:
        for stored, content in ((part.stored, part.content) for bound in base.bound for part in bound.modules):
            if not stored.borrowed_from:
                shape = stored.info.in_stored_order(content.shape[stored.experts is not None :])
                shapes |= dict.fromkeys(stored.own_names(), shape)
    return shapes
