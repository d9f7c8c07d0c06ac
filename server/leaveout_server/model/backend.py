"""What a way of running models must provide."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from leaveout.v1.model_service_pb2 import ModelSpec
from leaveout_server.model.losses import Link, Loss
from leaveout_server.model.measures import Measure
from leaveout_server.model.network import Network
from leaveout_server.model.sums import Sums


class Model(NamedTuple):
    network: Network
    link: Link
    measures: Mapping[str, Measure]
    loss: Loss | None  # unless it is a built-in one
    sums: Sums | None


class Placement(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    budget: int  # for one run's memory


class Backend(Protocol):
    name: str

    def check(self, spec: ModelSpec, weights: Collection[str]) -> None:
        """Refuses what it could not load, without running anything."""

    def load(self, spec: ModelSpec, stored: Mapping[str, Tensor], on: Placement, batch_rows: int) -> Model:
        """`batch_rows` is how many rows the loss took at once."""
