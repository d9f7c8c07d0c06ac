"""The machine's limits, and the least time that they leave for a build or a scan."""

import timeit
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import leaveout
from cases.case import Case
from timing import KERNELS, use_kernels


@dataclass(frozen=True)
class Machine:
    flops: dict[int, float]  # of a large matrix product, by the size of an element
    bandwidth: float  # in bytes a second

    @classmethod
    def measure(cls) -> "Machine":
        """The faster of torch and NumPy counts."""
        use_kernels(KERNELS[0])

        def fastest(work: object, x: Tensor) -> float:
            return min(min(timeit.repeat(lambda x=x: work(x, x), number=1, repeat=5)) for x in (x, x.numpy()))

        matrices = [torch.rand(2, 2000, 2000, dtype=dtype) for dtype in (torch.float32, torch.float64)]
        flops = {x.itemsize: 2 * 2000**3 / fastest(lambda a, b: a[0] @ b[1], x) for x in matrices}
        use_kernels("none")
        table = torch.rand(2**16, 2**12)
        return cls(flops, table.nbytes / fastest(lambda a, b: a @ b[0], table))

    def __str__(self) -> str:
        single, double = (self.flops[size] / 1e9 for size in (4, 8))
        return f"{single:.0f} GFLOP/s in float32, {double:.0f} in float64 and {self.bandwidth / 1e9:.0f} GB/s"

    def least_seconds(self, case: Case, info: leaveout.ModelInfo) -> dict[str, float]:
        rows, size, exact = info.rows, info.parameters, info.curvature == "exact"
        rate = self.flops[8 if exact else 4]
        return {
            "first answer": (3 * rows * size**2 + size**3 if exact else _ekfac_flops(case)) / rate,
            "influence 1": info.index_bytes / self.bandwidth,
            "scores": 2 * rows * size * len(case.queries[1]) / rate,
        }


def _ekfac_flops(case: Case) -> float:
    """Three passes with one gradient for each row (factors, eigenvalues, index), and the eigenvectors."""
    flops, rows = [], len(case.train[0])

    def count(layer: nn.Module, _: object, output: Tensor) -> None:
        outputs, inputs = layer.weight.flatten(1).shape
        positions, product, squares = output.numel() // outputs, 2 * inputs * outputs, inputs**2 + outputs**2
        flops.append(rows * positions * (3 * 2 * product + squares + 2 * (2 * squares + product)))
        flops.append(9 * (inputs**3 + outputs**3))

    hooks = [layer.register_forward_hook(count) for layer in case.layers.values()]
    case.module(case.train[0][:1])
    for hook in hooks:
        hook.remove()
    return sum(flops)
