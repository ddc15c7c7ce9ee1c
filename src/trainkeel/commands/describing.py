"""What a model knows, for someone who has been given its file."""

from trainkeel.base.settings import Tree
from trainkeel.registry.catalog import domain_of
from trainkeel.registry.models import ModelPath, open_model


def describe(path: ModelPath, params: ModelPath | None = None, trust_pickle: bool = False) -> Tree:
    """Give what `trainkeel info --json` prints. None stands for what the model does not know."""
    loaded = open_model(path, params, trust_pickle=trust_pickle)
    model = loaded.model
    record = model.record
    samples = {part: len(own) for part, own in (record.samples or {}).items()} or None
    return {
        "model": model.config.name,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "version": record.version,
        "parent": record.parent,
        **domain_of(model.config.name).describe(model),
        "data": record.data,
        "samples": samples,
        "allowed": record.allowed,
        "validation": loaded.metrics,
    }
