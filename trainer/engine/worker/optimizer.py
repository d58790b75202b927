"""What lasts from step to step: float32 master weights and momentum.

Each tensor has one owner among the workers, which holds it whole and does all of DisTrO's work on it. So the
payload and the applied bits cannot depend on how the compute copy is sharded.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from trainer.distro import compress, score
from trainer.distro.aggregate import apply_all
from trainer.distro.payload import Payload, PayloadError, PayloadSchema, Result
from trainer.distro.settings import DistroSettings
from trainer.errors import TrainerError
from trainer.models.writer import Shapes


def assign_owners(shapes: Shapes, workers: int) -> dict[str, int]:
    """The largest tensor left goes to the worker that holds least."""
    owners, held = {}, [0] * workers
    for name in sorted(shapes, key=lambda name: (-math.prod(shapes[name]), name)):
        owners[name] = held.index(min(held))
        held[owners[name]] += math.prod(shapes[name])
    return owners


class OptimizerShard:
    """One worker's tensors. They are kept at `home`, and worked on at `device`."""

    def __init__(
        self,
        shapes: Shapes,
        owned: Sequence[str],
        settings: DistroSettings,
        device: torch.device,
        home: torch.device,
    ) -> None:
        self._schema, self._settings = PayloadSchema(shapes, settings), settings
        self._device = device
        self.master = {name: torch.empty(shapes[name], device=home) for name in owned}
        self._momentum = {name: torch.zeros(shapes[name], device=home) for name in owned}
        self._last_result: dict[str, compress.Coefficients] = {}

    def move(self, home: torch.device) -> None:
        for tensors in (self.master, self._momentum):
            for name in tensors:
                tensors[name] = tensors[name].to(home)

    def look_ahead(self, name: str, lr: float, dtype: torch.dtype) -> Tensor:
        # Worked out at home: the result is a quarter of the size of what it is made from.
        ahead = torch.empty_like(self.master[name], dtype=dtype)
        compress.look_ahead(self.master[name], self._momentum[name], lr, out=ahead)
        return ahead.to(self._device)

    def encode(
        self, gradients: Mapping[str, Tensor], lr: float, follows_last_result: bool
    ) -> dict[str, Result]:
        previous, self._last_result = self._last_result if follows_last_result else {}, {}
        for momenta in self._visits(self._momentum):
            sent = {name: previous[name] for name in momenta if previous}
            self._last_result |= self._compress(momenta, gradients, lr, sent)
        return compress.to_host(self._last_result) if self._last_result else {}

    def rehearse(self, name: str, gradient: Tensor) -> None:
        """The work of `encode`, on a copy."""
        momentum = self._momentum[name].to(self._device, copy=True)
        compress.to_host(self._compress({name: momentum}, {name: gradient}, 1.0, {}))

    def support(self, gradients: Mapping[str, Tensor], payloads: Sequence[bytes]) -> dict[str, Tensor]:
        checked, chunkings = self._read(payloads), self._schema.chunkings
        return {
            name: score.support(gradient.to(self._device), [p.result(name) for p in checked], chunkings[name])
            for name, gradient in gradients.items()
        }

    def apply(self, payloads: Sequence[bytes], lr: float) -> None:
        checked = self._read(payloads)

        def results(name: str) -> list[Result]:
            return [payload.result(name) for payload in checked]

        for weights in self._visits(self.master):
            apply_all(weights, results, self._schema.chunkings, self._settings, lr)

    def reset_momentum(self) -> None:
        self._last_result.clear()
        for momentum in self._momentum.values():
            momentum.zero_()

    def _read(self, payloads: Sequence[bytes]) -> list[Payload]:
        try:
            return [self._schema.read(data) for data in payloads]
        except PayloadError as error:
            raise TrainerError(f"a result does not fit this model and settings: {error}") from None

    def _compress(
        self,
        momenta: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        lr: float,
        previous: Mapping[str, compress.Coefficients],
    ) -> dict[str, compress.Coefficients]:
        own = {name: gradients[name] for name in momenta}  # from the host, they go up a strip at a time
        chunkings, decay = self._schema.chunkings, self._settings.decay
        return compress.encode_all(momenta, own, chunkings, lr=lr, decay=decay, previous=previous)

    def _visits(self, tensors: Mapping[str, Tensor]) -> Iterator[Mapping[str, Tensor]]:
        """On the device: together if they live there, so that launches are few, or else one at a time."""
        if tensors and all(tensor.device.type == self._device.type for tensor in tensors.values()):
            yield tensors
            return
        for name, tensor in tensors.items():
            visitor = tensor.to(self._device)
            yield {name: visitor}
            tensor.copy_(visitor)
