"""The grouped top-k finds what a full sort does."""

import pytest
import torch

from leaveout_server.index.largest import largest


@pytest.mark.parametrize(("lines", "width", "count"), [(1, 50_021, 10), (40, 3001, 1), (9, 16_384, 200), (3, 40, 40)])
@pytest.mark.parametrize("order", ["random", "sorted", "ties"])
def test_it_equals_a_sort(lines, width, count, order):
    values = torch.randn(lines, width)
    values = {"random": values, "sorted": values.sort().values, "ties": values.round()}[order]
    places = largest(values, count)
    assert torch.equal(values.gather(1, places), values.sort(descending=True).values[:, :count])
    assert all(len(set(line)) == count for line in places.tolist())
