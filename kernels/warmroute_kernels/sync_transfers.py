"""Data transfers for the synchronous backends: the reference and the CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from warmroute_kernels.interface import Download, Pages, Pool


@dataclass(frozen=True)
class _CompletedDownload:
    tensors: list[torch.Tensor]

    def ready(self) -> bool:
        return True

    def arrays(self) -> list[NDArray[Any]]:
        return [tensor.cpu().numpy() for tensor in self.tensors]


class SyncTransfers:
    device: torch.device
    is_async = False

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def download(self, tensors: list[torch.Tensor]) -> Download:
        return _CompletedDownload(tensors)

    def new_host_pool(self, shape: tuple[int, int, int]) -> Pool:
        return torch.empty(shape, dtype=torch.int32)

    def copy_pages(self, source: Pool, sources: Pages, target: Pool, targets: Pages) -> None:
        for source_page, target_page in zip(sources.tolist(), targets.tolist(), strict=True):
            target[:, target_page] = source[:, source_page]
