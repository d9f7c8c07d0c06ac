"""Bad input gets the fitting status and a message that names its cause. Nothing is left behind."""

import hashlib
import os
import threading

import grpc
import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import leaveout
from leaveout import InvalidArgument, NotFound
from leaveout.export.registration import prepare
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.graph_pb2 import Argument
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub
from oracle import assert_close
from samples import classification, logistic, mlp, regression
from servers import serving, wait_until

X, Y = classification(30, classes=3)


def changed(array, place, value):
    array = np.array(array, dtype=type(value) if isinstance(value, float) else None)
    array[place] = value
    return array


def files_in(store):
    # os.walk passes over a folder that the server removes meanwhile.
    return [name for folder, _, names in os.walk(store) for name in names if (folder, name) != (str(store), "lock")]


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with serving(store) as (server, client):
        yield store, server, client


def diverged():
    network = mlp(4, 3)
    network[0].weight.data[1, 1] = torch.nan
    return network


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": (changed(X, (17, 2), np.nan), Y)}, r"training row 17 has nan in the input 'input' at \[2\]"),
        ({"train": (X, changed(Y, 17, np.inf)), "model": mlp(4, 1), "loss": "mse"}, "row 17 has inf in its target"),
        ({"train": (X, changed(Y, 17, 3))}, "training row 17: a label is outside the model's 3 classes"),
        ({"train": (X, changed(Y, 17, 0.5))}, "training row 17: a label must be a whole number"),
        ({"train": (X, changed(Y, 17, -1)), "loss": nn.NLLLoss()}, "training row 17: a label is outside"),
        ({"train": (X, Y[:-1])}, "30 in the input 'input', 29 in the targets"),
        ({"train": (X[:, :3], Y)}, r"fails on rows of torch.float32 \[3\]"),
        ({"train": (X, None)}, "need targets"),
        ({"train": (X[:0], Y[:0])}, "no rows"),
        ({"train": (X, Y.astype(str))}, "must be numbers"),
        ({"train": ([[1, 2], [3]], [0, 1])}, "rows of one shape"),
        ({"loss": None}, "needs `loss`"),
        ({"loss": "hinge"}, "one of 'mse'"),
        ({"loss": "mse"}, "one target for each output"),
        ({"loss": "binary_cross_entropy", "model": mlp(4, 1)}, "row .*: binary cross-entropy needs a target from 0"),
        ({"loss": lambda o, t: (o - o.detach()).abs().sqrt().sum()}, "row 0: the loss has no finite gradient"),
        ({"model": diverged()}, "'0.weight' must hold finite floats"),
        ({"model": "resnet"}, "must be a torch module"),
        ({"model": mlp(4, 3).requires_grad_(False)}, "no parameter requires gradients"),
        ({"parameters": ["head.*"]}, "matches no parameter; there are '0.weight', '0.bias'"),
        ({"weights": changed(np.ones(30), 17, -1.0)}, "row 17 has the weight -1"),
        ({"weights": np.ones(5)}, "each of the 30 rows"),
        ({"ids": ["a"]}, "each of the 30 rows"),
        ({"l2": -1}, "l2 must be a finite number of 0 or more"),
        ({"damping": float("nan")}, "damping must be a finite number"),
        ({"curvature": "lissa"}, "one of 'auto'"),
        ({"name": "../up"}, "not a model name"),
        ({"name": ""}, "not a model name"),
        (
            {"model": logistic().fit(X, Y), "loss": None, "train": (X, changed(Y, 17, 9))},
            "row 17 has the unknown label",
        ),
        (
            {
                "model": nn.Sequential(nn.Embedding(5, 3), nn.Flatten()),
                "train": (changed(np.ones((30, 1), int), 17, 5), Y),
            },
            "training row 17: an embedding's index, such as a token id, is outside the range 0 to 4",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_registration(empty, change, message):
    store, _, client = empty
    arguments = {"name": "bad", "model": mlp(4, 3), "train": (X, Y), "loss": "cross_entropy"} | change
    with pytest.raises(InvalidArgument, match=message):
        client.register(**arguments)
    assert client.models() == []
    assert files_in(store) == []


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.influence((X[:, :3], Y)), r"must have shape \[rows, 4\], but has \[30, 3\]"),
        (lambda m: m.influence(X[0]), "first axis counts the rows"),
        (lambda m: m.influence((changed(X, 17, np.nan), Y)), "query 17 has nan"),
        (lambda m: m.influence((X, changed(Y, 17, 3))), "query 17 has the unknown label 3; use one of the classes 0"),
        (lambda m: m.influence(({"x": X}, Y)), "takes the inputs 'input', but got 'x'"),
        (lambda m: m.influence(None), "queries are missing"),
        (lambda m: m.influence(X, top_k=0), "top_k must be 1 or more"),
        (lambda m: m.influence(X, top_k=2.5), "top_k must be a whole number"),
        (lambda m: m.influence(X, select="best"), "one of 'magnitude'"),
        (lambda m: m.influence(X, refine=-1), "refine must be 0 or more"),
        (lambda m: m.influence(X, rows=[]), "list of rows is empty"),
        (lambda m: m.scores(X, measure="accuracy"), "no measure 'accuracy'; the model has 'loss', 'margin'"),
        (lambda m: m.scores(X, measure=abs), "give functions to register"),
        (lambda m: m.scores(X, measure=leaveout.Output(3)), "outputs 0 to 2"),
        (lambda m: m.scores(None, measure=leaveout.Parameter("w", 0)), "there are 'coef', 'intercept'"),
        (lambda m: m.scores(None, measure=leaveout.Parameter("coef", 12)), "elements 0 to 11"),
        (lambda m: m.leave_one_out([30]), "no training row 30; the rows are 0 to 29"),
        (lambda m: m.leave_one_out([-1]), "no training row -1"),
        (lambda m: m.leave_one_out(method="exact"), "one of 'auto'"),
        (lambda m: m.without([4, 4]), "row 4 is listed more than once"),
        (lambda m: m.without([0.5]), "list of row numbers"),
        (lambda m: m.without(None), "needs its rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_question(either_client, ask, message):
    model = either_client.register("asked", logistic().fit(X, Y), (X, Y))
    with pytest.raises(InvalidArgument, match=message):
        ask(model)
    assert model.scores((X, Y)).shape == (30, 30)


def test_unknown_models_and_versions(either_client):
    either_client.register("known", logistic().fit(X, Y), (X, Y))
    with pytest.raises(NotFound, match="no model 'unknown'; register it, or use one of: '"):
        either_client.model("unknown")
    for version in ("0123456789abcdef", "../known"):
        with pytest.raises(NotFound, match="has no version"):
            either_client.model("known", version)
        with pytest.raises(NotFound, match="has no version"):
            either_client.delete("known", version)
    with pytest.raises(InvalidArgument, match="either the version to delete, or all_versions"):
        either_client.delete("known")


def test_a_server_that_is_not_there(tmp_path):
    with leaveout.Client(f"unix:{tmp_path}/none") as client, pytest.raises(leaveout.Unavailable, match="none"):
        client.models()


def upload_messages(registration):
    yield pb.RegisterModelRequest(header=pb.RegisterHeader(name="raw", spec=registration.spec))
    for digest, blob in registration.blobs.items():
        yield pb.RegisterModelRequest(chunk=pb.BlobChunk(digest=digest, data=blob.read()))


def ridge_registration():
    return prepare(Ridge().fit(*regression()), regression()).with_blobs()


def set_operator(name):
    return lambda registration: setattr(registration.spec.graph.nodes[0], "operator", name)


def replace_rows(registration):
    del registration.blobs[registration.spec.rows[0]]
    registration.spec.rows[0] = registration.add(lambda: b"not safetensors")


def cut_a_blob_short(registration):
    digest = registration.spec.rows[0]
    data = registration.blobs[digest].read()
    registration.blobs[digest] = type(registration.blobs[digest])(1, lambda: data[:-1])


@pytest.mark.parametrize(
    ("spoil", "code", "message"),
    [
        (set_operator("aten.from_file.default"), "INVALID_ARGUMENT", "not on the server's allow-list"),
        (set_operator("aten.add_.Tensor"), "INVALID_ARGUMENT", "not on the server's allow-list"),
        (set_operator("aten.add.out"), "INVALID_ARGUMENT", "not on the server's allow-list"),
        (set_operator("python.eval"), "INVALID_ARGUMENT", "not on the server's allow-list"),
        (lambda r: r.spec.graph.output.CopyFrom(Argument(node=5)), "INVALID_ARGUMENT", "does not exist"),
        (lambda r: r.spec.ClearField("loss"), "INVALID_ARGUMENT", "needs a loss"),
        (lambda r: r.spec.parameters.append("slope"), "INVALID_ARGUMENT", "no values for the parameters 'slope'"),
        (lambda r: r.spec.rows.append("../../x"), "INVALID_ARGUMENT", "not a blob's digest"),
        (lambda r: r.spec.rows.append(hashlib.sha256().hexdigest()), "ABORTED", "was not uploaded"),
        (replace_rows, "INVALID_ARGUMENT", "not a usable safetensors file"),
        (cut_a_blob_short, "DATA_LOSS", "incomplete or damaged"),
    ],
)
def test_a_bad_upload_through_stubs(empty, spoil, code, message):
    store, server, _ = empty
    registration = ridge_registration()
    spoil(registration)
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        ModelServiceStub(channel).RegisterModel(upload_messages(registration))
    assert caught.value.code().name == code
    assert message in caught.value.details()
    assert files_in(store) == []


@pytest.mark.parametrize("sent", [2, 3], ids=["midway", "before the end of the stream"])
def test_an_upload_that_is_cut_off_leaves_nothing(empty, sent):
    store, server, client = empty
    released = threading.Event()

    def stalling():
        yield from list(upload_messages(ridge_registration()))[:sent]
        released.wait()

    with grpc.insecure_channel(server.address) as channel:
        call = ModelServiceStub(channel).RegisterModel.future(stalling())
        wait_until(lambda: len(files_in(store)) == sent)
        call.cancel()
    released.set()
    wait_until(lambda: not files_in(store))
    assert client.models() == []


def test_numbers_that_may_be_names_or_positions_of_classes(client):
    network, names, options = mlp(4, 3), np.array(["1", "2", "3"]), {"loss": "cross_entropy", "damping": 0.1}
    named = client.register("stars", network, (X, names[Y]), classes=names, **options)
    numbered = client.register("stars", network, (X, Y), classes=names, **options)
    assert_close(named.scores((X, names[Y])), numbered.scores((X, Y)))
    for target in (1, 1.0):
        with pytest.raises(InvalidArgument, match="names or the positions of the classes '1', '2', '3'"):
            named.scores((X[:1], [target]))
