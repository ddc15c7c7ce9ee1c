"""A run keeps its own settings, so a default that has changed since is no changed setting."""

import json
import math
from dataclasses import dataclass

from trainkeel.base.migrations import stamp
from trainkeel.base.redaction import redacted_tree
from trainkeel.base.settings import Layer, Tree, lookup
from trainkeel.engine.config import rate_factor
from trainkeel.engine.resume import is_operational
from trainkeel.registry.layers import as_layer, rivals

#: Settings that are worked out from the data where the user leaves them open.
FROM_DATA = (
    *("model.elements", "model.sel", "model.extensive", "model.fidelities", "model.state_features"),
    *("model.fidelity_isolated_atoms", "model.network", "model.repulsion_limits"),
    *("loss.energy", "loss.forces", "loss.virial", "loss.stress"),
)
_RATES = ("optimizer.lr", "schedule.final_lr", "schedule.max_lr")


@dataclass(frozen=True)
class Earlier:
    """The run that a command resumes."""

    #: Its `config.yaml`, fully resolved.
    settings: Tree
    #: The keys that its user gave when it began. The first release did not record them.
    given: Layer | None = None

    def is_of_kind(self, model: Tree) -> bool:
        """Tell whether its settings suit this `model` section at all."""
        own = self.settings.get("model", {})
        same_outputs = bool(own.get("targets")) == bool(model.get("targets"))
        return own.get("name") == model["name"] and same_outputs

    def withdrawn(self, written: Layer) -> set[str]:
        """Give the keys that the user set then and does not set now, with their rivals."""
        gone = (self.given or {}).keys() - written.keys()
        return gone | {rival for key in gone for rival in rivals(key)}

    def kept(self, written: Layer) -> Layer:
        """Give the settings that take the place of the defaults.

        A withdrawn key is not among them. It goes back to its default, so the change is noticed.
        """
        withdrawn = self.withdrawn(written)
        own = as_layer(self.settings).items()
        kept = {k: v for k, v in own if k not in withdrawn and not is_operational(k)}
        if written.get("train.batches_joined") != "ranks":
            return kept
        if self.given is None:
            kept["train.scale_lr"] = self._scaling(written.get("optimizer.lr"))
        if written.get("train.scale_lr", kept.get("train.scale_lr")) in ("linear", "sqrt"):
            # The run's own rates have been multiplied already.
            return {key: value for key, value in kept.items() if key not in _RATES}
        return kept

    def resolved(self, written: Layer) -> Layer:
        """Give the run's answers for what the user left to the data, then as now."""
        own, then = as_layer(self.settings), written if self.given is None else self.given
        return {
            key: own[key]
            for key, value in written.items()
            if key in own and key in FROM_DATA and _is_open(value) and then.get(key, value) == value
        }

    def _scaling(self, asked: object) -> str:
        """Find the `train.scale_lr` that led from the rate asked for to the run's own."""
        rate = lookup(self.settings, "optimizer.lr")
        ranks = lookup(self.settings, "train.batches_joined")
        if ranks > 1 and isinstance(asked, int | float):
            for law in ("linear", "sqrt"):
                if math.isclose(asked * rate_factor(law, ranks), rate):
                    return law
        return "none"


def _is_open(value: object) -> bool:
    """Tell whether a value leaves anything to the data. A hosted model's section may, anywhere."""
    return value is None or isinstance(value, dict) or str(value).startswith("auto")


def given_text(written: Layer) -> str:
    """Write the text of `given.json`, from which a resume knows what its user had set."""
    given = {key: value for key, value in written.items() if not is_operational(key)}
    return json.dumps(stamp("given") | {"settings": redacted_tree(given)}, default=str) + "\n"
