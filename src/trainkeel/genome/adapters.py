"""The settings of an adapter, which a model has and which a fine-tune asks for."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from trainkeel.base.settings import Section, Tree


class AdapterKeys(Section):
    """They have the names that Baskerville's `transfer` section gives them."""

    adapter: (
        Literal["houlsby", "houlsby_se", "lora", "lora_full", "lora_conv", "locon", "ia3"] | None
    ) = None
    """The few weights that are added to the trunk, so that a fine-tune need train no others."""
    adapter_latent: PositiveInt = 8
    """The width of Houlsby's adapters, or the rank of `lora` and `lora_full`."""
    lora_alpha: PositiveFloat = 16
    """`lora` and `lora_full` scale their change by this over their rank."""
    conv_select: PositiveInt | None = 4
    """`lora_conv`, `locon` and `houlsby_se` adapt the last so many convolutions. Null is all."""
    conv_latent: PositiveInt = 4
    """The rank of what `locon` and `houlsby_se` add to a convolution."""
    locon_alpha: PositiveFloat = 1
    """`locon` scales its change by this over its rank."""

    @property
    def adapter_keys(self) -> Tree:
        """These keys alone, without those of a subclass."""
        return {key: getattr(self, key) for key in AdapterKeys.model_fields}
