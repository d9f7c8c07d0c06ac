"""Passes over training rows read nothing back from the device. On `meta`, reading any value is an error."""

import dataclasses

import pytest
import torch

from architectures import ARCHITECTURES
from leaveout.export.registration import prepare
from leaveout.v1.model_service_pb2 import CURVATURE_EKFAC, Plan
from leaveout_server.curvature import calibration, ekfac
from leaveout_server.index.live import scores_along
from leaveout_server.model.backend import Placement
from leaveout_server.passes.rows import Rows
from leaveout_server.runtime.assembly import assemble
from leaveout_server.storage.blocks import Block, BlockRows

META = torch.device("meta")


class Unpaused:
    def pause(self, *_):
        pass


def on_meta(name):
    module, train, loss = ARCHITECTURES[name]()[:3]
    exported = prepare(module, train, loss=loss)._exported
    inputs = [exported.rows.inputs[given.name][:] for given in exported.spec.inputs]
    targets = None if exported.rows.targets is None else exported.rows.targets[:]
    rows = Rows(BlockRows([Block(inputs, targets)], None, "row", torch.float32, META), Unpaused(), 2**30, 3)
    rows.first = dataclasses.replace(rows.first, surveyed=True)
    weights = {key: torch.as_tensor(x).detach() for key, x in exported.weights.items()}
    objective = assemble(exported.spec, weights, rows, Placement(torch.float32, META, 2**30))[1]
    return dataclasses.replace(objective, plan=Plan(curvature=CURVATURE_EKFAC, fisher_samples=1))


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")
@pytest.mark.parametrize("name", ["GPT-2", "LSTM", "grouped convolution"])
def test_no_pass_after_the_first_reads_from_the_device(name):
    objective = on_meta(name)
    objective.rows.surveyed = True
    numbers, directions = objective.rows.numbers(), objective.theta.new_empty(2, len(objective.theta))
    results = [
        *ekfac._moments(objective, numbers),
        *ekfac._squares(objective, numbers, {}),
        *calibration._signed_sums(objective, numbers, 2),
        *calibration._curvature_along(objective, directions, numbers),
        *calibration._curvature_times(objective, directions),
        scores_along(objective, directions, numbers),
    ]
    assert {result.device for result in results} == {META}


def test_rows_that_were_not_surveyed_are_still_checked():
    objective = on_meta("GPT-2")
    with pytest.raises(RuntimeError, match="meta"):
        scores_along(objective, objective.theta[None], None)
