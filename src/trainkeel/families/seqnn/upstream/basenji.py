"""The spellings of Basenji, Baskerville's forerunner, with the meanings that they had."""

from collections.abc import Callable, Mapping

from trainkeel.base.console import log
from trainkeel.base.errors import InputError
from trainkeel.base.settings import Tree

_RENAMED_BLOCKS: dict[str, Tree] = {
    "dense": {"name": "final"},
    "fpn_unet": {"name": "unet_conv", "upsample_conv": True},
}
_RENAMED_KEYS = {"strides": "stride", "bn_gamma": "norm_gamma"}
#: The values of `bn_type`, which only a block could give.
_NORMS = {"standard": "batch", "sync": "batch-sync"}


def modernised(model: Tree) -> Tree:
    """Rewrite a `model` section in today's spelling. One that has it already stays as it is."""
    has_norm = bool(model.get("batch_norm"))
    if has_norm and model.get("norm_type"):
        raise InputError("model.batch_norm and model.norm_type are both given. Keep norm_type.")
    section = with_blocks(model, lambda block: _block(block, has_norm))
    section.pop("batch_norm", None)
    return section | {"norm_type": "batch"} if has_norm else section


def with_blocks(model: Tree, change: Callable[[Tree], Tree]) -> Tree:
    """Copy a `model` section, and change each block of its trunk and its heads."""

    def changed(part: object) -> object:
        if isinstance(part, list):
            return [changed(block) for block in part]
        return change(dict(part)) if isinstance(part, Mapping) else part  # That is refused later.

    return {
        key: changed(value) if key == "trunk" or str(key).startswith("head") else value
        for key, value in model.items()
    }


def _block(block: Tree, model_has_norm: bool) -> Tree:
    for old, new in _RENAMED_KEYS.items():
        if old in block and new not in block:
            block[new] = block.pop(old)
    block |= _RENAMED_BLOCKS.get(str(block.get("name")), {})
    has_norm = block.get("batch_norm", model_has_norm)
    if "norm_type" not in block and block.keys() & {"batch_norm", "bn_type"}:
        block.pop("batch_norm", None)
        kind = str(block.pop("bn_type", "standard"))
        block["norm_type"] = _NORMS.get(kind, kind) if has_norm else None
    if has_norm and block.get("name") in ("conv_block", "conv_tower"):
        _keep_old_meanings(block)
    return block


def _keep_old_meanings(block: Tree) -> None:
    """Spell out what `conv_block` did while `batch_norm` was a key, and does no longer."""
    if block.get("norm_gamma") is None:
        block["norm_gamma"] = "zeros" if block.get("residual") else "ones"
    # `valid` reached the convolution at first, and later the pool. With no pool, it is the former.
    if block.get("padding") == "valid" and block.get("pool_size", 1) == 1:
        block["conv_padding"] = block.pop("padding")
        log.info(
            "A %s has padding valid and no pool, so its convolution is unpadded, as in Basenji "
            "until November 2020.",
            block["name"],
        )
