"""A loss whose curvature is found by autograd."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from leaveout_server.model.losses import Loss
from leaveout_server.passes.batches import Batch


class GeneralLoss(Loss):
    """Finds its curvature by autograd. Negative curvature counts as none, so that the Gauss-Newton matrix has none."""

    name = "custom"
    _MOST_DENSE_OUTPUTS = 256
    _LANCZOS_STEPS = 12

    def root_product(self, outputs: Tensor, batch: Batch, vectors: Tensor) -> Tensor:
        product, size = Loss.curvature(self, outputs, batch), vectors.shape[2]

        def multiply(flat: Tensor) -> Tensor:
            changes = flat.transpose(0, 1).reshape(-1, *outputs.shape)
            return torch.vmap(product)(changes).reshape(-1, len(batch), size).transpose(0, 1)

        if size <= self._MOST_DENSE_OUTPUTS or vectors.shape[1] >= size:
            identity = torch.eye(size, dtype=outputs.dtype, device=outputs.device)
            result = vectors @ _square_root(multiply(identity.expand(len(batch), -1, -1)))
        else:
            result = self._lanczos_root_product(multiply, vectors)
        return result.reshape(*vectors.shape[:2], *outputs.shape[1:])

    def _lanczos_root_product(self, multiply: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
        basis, images = [F.normalize(vectors, dim=2)], []
        while True:
            images.append(multiply(basis[-1]))
            span = torch.stack(basis, 2)
            if len(images) == self._LANCZOS_STEPS:
                root = _square_root(span @ torch.stack(images, 3))
                return (root[:, :, :1] @ span)[:, :, 0] * vectors.norm(dim=2, keepdim=True)
            fresh = images[-1][:, :, None]
            for _ in range(2):
                fresh = fresh - (fresh @ span.mT) @ span
            exhausted = fresh[:, :, 0].norm(dim=2) <= 1e-5 * images[-1].norm(dim=2)
            basis.append(F.normalize(fresh[:, :, 0], dim=2, eps=1e-30) * ~exhausted[..., None])

    def curvature(self, outputs: Tensor, batch: Batch) -> Callable[[Tensor], Tensor]:
        if outputs[0].numel() > self._MOST_DENSE_OUTPUTS:
            return Loss.curvature(self, outputs, batch)
        root = self.roots(outputs, batch).reshape(len(batch), -1, outputs[0].numel())
        matrix = root.mT @ root
        return lambda change: (matrix @ change.reshape(len(batch), -1, 1)).reshape(change.shape)


def _square_root(matrices: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices.nan_to_num(0, 0, 0))
    return (vectors * values.clamp_min(0).sqrt()[..., None, :]) @ vectors.mT
