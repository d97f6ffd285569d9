"""Flux.1 Kontext."""

from trainer.adapters.formats.kohya import Base
from trainer.models.flux.model import Flux
from trainer.models.flux_kontext.spec import FluxKontextSpec
from trainer.models.image.editing import EditingFamily


class FluxKontext(EditingFamily, Flux):
    """Flux, whose transformer is given the control image's patches after the target's."""

    spec = FluxKontextSpec()

    def describe_base(self) -> Base:
        return Base("flux_kontext", "Flux.1-dev-Kontext", "networks.lora_flux")
