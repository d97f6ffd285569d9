"""What a denoiser is taught to predict, and the sampler that goes with it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trainer.errors import JobError
from trainer.objectives.base import Loss, Objective, Slot, to_device
from trainer.recipe.schema import Train
from trainer.sources.component_files import folder_of

Predict = Callable[[Tensor, Tensor], Tensor]  # from one noisy latent and its time


class Latent(NamedTuple):
    """A sample's clean latent at one step, and how much it counts."""

    values: Tensor
    mask: Tensor  # the weight of each latent pixel
    weight: float


class NoisedSample(NamedTuple):
    """What the denoiser is shown, what it should answer, and the weight of that noise level."""

    noisy: Tensor
    time: Tensor
    target: Tensor
    weight: Tensor


class Denoiser(Protocol):
    """What these objectives need of a model family."""

    device: torch.device

    def draw_latent(self, slot: Slot) -> Latent: ...

    def denoise(self, slots: Sequence[Slot], noisy: Tensor, time: Tensor) -> Tensor: ...


class Denoising(Objective):
    """The weighted squared error of a prediction that is made from a noised latent."""

    prediction: str  # what the target is, as the exported metadata names it

    @abstractmethod
    def add_noise(self, clean: Tensor, noise: Tensor, generator: torch.Generator) -> NoisedSample: ...

    @abstractmethod
    def sample(self, predict: Predict, latent: Tensor, steps: int) -> Tensor:
        """The clean latent that `predict` leads to from pure noise."""

    def loss(self, model: Denoiser, slots: Sequence[Slot]) -> Loss:
        samples = []
        for slot in slots:
            latent = model.draw_latent(slot)
            noise = torch.randn(latent.values.shape, generator=slot.generator("noise"))
            offset = torch.randn(len(noise), generator=slot.generator("offset"))  # one for each channel
            noise.movedim(0, -1).add_(self.settings.noise_offset * offset)
            sample = self.add_noise(latent.values, noise, slot.generator("timestep"))
            samples.append(sample._replace(weight=latent.mask * sample.weight * latent.weight))
        columns = zip(*samples, strict=True)
        noisy, time, target, weight = (to_device(torch.stack(column), model.device) for column in columns)
        errors = (model.denoise(slots, noisy, time) - target).square() * weight
        return Loss(errors.flatten(1).mean(1).sum())


class NoisePrediction(Denoising):
    """Epsilon or v-prediction. Time is a whole step, and 0 is nearly clean."""

    @classmethod
    def is_chosen(cls, predicts: str, settings: Train) -> bool:
        return predicts == "noise"

    def __init__(self, model_folder: Path, settings: Train) -> None:
        from diffusers import DDIMScheduler  # here, so that a text job never imports diffusers

        super().__init__(model_folder, settings)
        changes = {"prediction_type": settings.prediction, "rescale_betas_zero_snr": settings.zero_terminal_snr}
        given = {name: value for name, value in changes.items() if value is not None}
        self._scheduler = DDIMScheduler.from_pretrained(
            folder_of(model_folder, "scheduler"), clip_sample=False, timestep_spacing="trailing", **given
        )
        self.prediction = self._scheduler.config.prediction_type
        if self.prediction not in ("epsilon", "v_prediction"):
            raise JobError("model_invalid", f"Prediction type {self.prediction} is not supported")

    def add_noise(self, clean: Tensor, noise: Tensor, generator: torch.Generator) -> NoisedSample:
        levels = self._scheduler.alphas_cumprod
        first, last = (bound * len(levels) // 1000 for bound in self.settings.timestep_range)
        time = torch.randint(first, max(last, first + 1), (), generator=generator)
        signal, spread = levels[time].sqrt(), (1 - levels[time]).sqrt()
        is_velocity, weight = self.prediction == "v_prediction", torch.ones(())
        if gamma := self.settings.min_snr_gamma:
            snr = (signal / spread).square().clamp(min=1e-12)
            weight = snr.clamp(max=gamma) / (snr + 1 if is_velocity else snr)
        target = signal * noise - spread * clean if is_velocity else noise
        return NoisedSample(signal * clean + spread * noise, time, target, weight)

    def sample(self, predict: Predict, latent: Tensor, steps: int) -> Tensor:
        self._scheduler.set_timesteps(steps)
        for time in self._scheduler.timesteps:
            latent = self._scheduler.step(predict(latent, time), time, latent).prev_sample
        return latent


class FlowMatching(Denoising):
    """The velocity from image to noise. Time is the share of noise, from 0 to 1."""

    prediction = "flow"

    @classmethod
    def is_chosen(cls, predicts: str, settings: Train) -> bool:
        return predicts == "flow"

    def __init__(self, model_folder: Path, settings: Train) -> None:
        from diffusers import FlowMatchEulerDiscreteScheduler

        super().__init__(model_folder, settings)
        self._config = FlowMatchEulerDiscreteScheduler.from_pretrained(model_folder / "scheduler").config

    def add_noise(self, clean: Tensor, noise: Tensor, generator: torch.Generator) -> NoisedSample:
        time = self._draw_time(generator, self.settings.flow_shift or self._native_shift(clean))
        return NoisedSample(torch.lerp(clean, noise, time), time, noise - clean, torch.ones(()))

    def time_of(self, seed: int) -> Tensor:
        """That of the slot with this seed. With `train.flow_shift`, the sample has no say in it."""
        assert self.settings.flow_shift
        return self._draw_time(Slot({}, seed).generator("timestep"), self.settings.flow_shift)

    def _draw_time(self, generator: torch.Generator, shift: float) -> Tensor:
        if self.settings.timestep_sampling == "uniform":
            share = torch.rand((), generator=generator)
        else:
            share = torch.randn((), generator=generator).sigmoid()
        first, last = (bound / 1000 for bound in self.settings.timestep_range)
        return first + (last - first) * _shifted(share, shift)

    def sample(self, predict: Predict, latent: Tensor, steps: int, shift: float | None = None) -> Tensor:
        times = _shifted(torch.linspace(1, 0, steps + 1), shift or self._native_shift(latent))
        for time, change in zip(times, times.diff(), strict=False):
            latent = latent + change * predict(latent, time)
        return latent

    def _native_shift(self, latent: Tensor) -> float:
        """The one that the model's own sampler uses at this size."""
        config, patches = self._config, latent[0].numel() / 4
        if not config.use_dynamic_shifting:
            return config.get("flow_shift", config.shift)  # as the multistep schedulers name it
        along = (patches - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        return math.exp(config.base_shift + along * (config.max_shift - config.base_shift))


def _shifted(share: Tensor, shift: float) -> Tensor:
    return shift * share / (1 + (shift - 1) * share)
