"""Moving data, for kernels whose operations have run by the time that they return."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from warmroute_kernels.interface import Download, Pages, Pool


@dataclass(frozen=True)
class _Arrived:
    tensors: list[torch.Tensor]

    def ready(self) -> bool:
        return True

    def arrays(self) -> list[NDArray[Any]]:
        return [tensor.cpu().numpy() for tensor in self.tensors]


class PlainCopies:
    device: torch.device
    overlaps = False

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def download(self, tensors: list[torch.Tensor]) -> Download:
        return _Arrived(tensors)

    def new_host_pool(self, shape: tuple[int, int, int]) -> Pool:
        return torch.empty(shape, dtype=torch.int32)

    def copy_pages(self, source: Pool, sources: Pages, target: Pool, targets: Pages) -> None:
        for origin, place in zip(sources.tolist(), targets.tolist(), strict=True):
            target[:, place] = source[:, origin]
