"""Flux.1 Kontext, as the supervisor knows it."""

from typing import ClassVar

from trainer.models.flux.spec import FluxSpec
from trainer.models.image.spec import CONTROL_SETTINGS, REGULARISATION_SETTINGS


class FluxKontextSpec(FluxSpec):
    """Flux.1 dev's networks, trained to edit one image."""

    name = "flux_kontext"
    implementation = "trainer.models.flux_kontext.model:FluxKontext"
    pipeline = "FluxKontextPipeline"
    settings = (FluxSpec.settings | CONTROL_SETTINGS) - REGULARISATION_SETTINGS
    needs_controls = True
    control_counts = range(1, 2)
    single_file_signs: ClassVar = {"guidance_in.": "black-forest-labs/FLUX.1-Kontext-dev"}
