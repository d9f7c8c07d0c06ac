"""A call ends with the status of what went wrong, and an upload is stored or dropped to match."""

import itertools
import threading

import grpc
import pytest
import torch
from grpc import _server
from sklearn.linear_model import Ridge

import leaveout
from leaveout.export.registration import prepare
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub
from leaveout_server.backends.graph import program
from leaveout_server.passes.rows import Rows
from leaveout_server.rpc import interceptor
from leaveout_server.runtime.catalog import Catalog
from oracle import assert_close
from samples import classification, loan_pipeline, loans, mlp, regression, trained
from servers import metric, serving, wait_until

TRAIN = classification(classes=3)
FAULTS = {
    "the device": (torch.AcceleratorError("an illegal memory access was encountered"), leaveout.Internal),
    "cuBLAS": (RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"), leaveout.Internal),
    "cuDNN": (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"), leaveout.Internal),
    "oneDNN": (RuntimeError("could not create a primitive"), leaveout.Internal),
    "the system": (OSError(24, "Too many open files"), leaveout.Internal),
    "a bug": (NameError("no such name"), leaveout.Internal),
    "now and then": (RuntimeError("anything at all"), leaveout.Internal),
    "another process's memory": (torch.OutOfMemoryError("out of memory"), leaveout.ResourceExhausted),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_of_the_server_is_not_blamed_on_the_upload(client, monkeypatch, name):
    (fault, status), network, calls = FAULTS[name], trained(mlp(4, 5, 3), *TRAIN), itertools.count()
    label, look_up = f"fault-{list(FAULTS).index(name)}", program.library_operator

    def failing(operator):
        def call(*arguments, **keywords):
            if name != "now and then" or next(calls) % 2 == 0:
                raise fault
            return look_up(operator)(*arguments, **keywords)

        return call

    options = {"loss": "cross_entropy", "damping": 0.1}
    with monkeypatch.context() as patch:
        patch.setattr(program, "library_operator", failing)
        model = client.register(label, network, TRAIN, wait=False, **options)
        with pytest.raises(status):
            model.wait()
    assert_close(model.wait().scores(TRAIN), client.register("sound", network, TRAIN, **options).scores(TRAIN))


def test_memory_that_runs_out_in_a_pass_keeps_the_upload(client, monkeypatch):
    def exhausted(rows, *_, **__):
        return list(original(rows, lambda batch: torch.empty(2**60, dtype=torch.uint8), 1))

    original = Rows.map
    with monkeypatch.context() as patch:
        patch.setattr(Rows, "sum", exhausted)
        model = client.register("cramped-pass", mlp(4, 3), TRAIN, loss="cross_entropy", damping=0.1, wait=False)
        with pytest.raises(leaveout.ResourceExhausted, match="even one row"):
            model.wait()
    assert model.wait().info.state == "ready"


@pytest.mark.parametrize("blobs_are_stored", [False, True])
def test_a_cancelled_upload_stores_nothing_however_late_grpc_says_so(tmp_path, monkeypatch, blobs_are_stored):
    def never_told(state):
        """gRPC's own handler of a call's end, without the part that marks it as cancelled."""

        def ended(_):
            with state.condition:
                return _server._possibly_finish_call(state, _server._RECEIVE_CLOSE_ON_SERVER_TOKEN)

        return ended

    fit, released, sent = Ridge().fit(*regression()), threading.Event(), threading.Semaphore(0)
    registration = prepare(fit, regression()).with_blobs()
    messages = [{"header": {"name": "m", "spec": registration.spec}}]
    if not blobs_are_stored:
        messages += [{"chunk": {"digest": digest, "data": blob.read()}} for digest, blob in registration.blobs.items()]

    def counted(*arguments, received=interceptor._received):
        for request in received(*arguments):
            sent.release()
            yield request

    def stalling():
        yield from (pb.RegisterModelRequest(**message) for message in messages)
        released.wait()

    with serving(tmp_path) as (server, client), grpc.insecure_channel(server.address) as channel:
        before = [client.register("earlier", fit, regression()).info] if blobs_are_stored else []
        monkeypatch.setattr(_server, "_receive_close_on_server", never_told)
        monkeypatch.setattr(interceptor, "_received", counted)
        call = ModelServiceStub(channel).RegisterModel.future(stalling())
        assert all(sent.acquire(timeout=60) for _ in messages)
        call.cancel()
        released.set()
        wait_until(lambda: metric(server, "grpc_server_handled_total", grpc_method="RegisterModel") > len(before))
        assert client.models() == before
        assert ModelServiceStub(channel).RegisterModel(stalling()).info.name == "m"


@pytest.mark.parametrize("text", ["文", "🙂", "%", "\0", "a", "é1", "\udc80"], ids=ascii)
def test_a_long_message_keeps_its_status_and_both_ends(client, monkeypatch, text):
    def refuse(_):
        raise leaveout.NotFound(f"the cause: {text * count}; the way out")

    monkeypatch.setattr(Catalog, "infos", refuse)
    shown = text.encode(errors="backslashreplace").decode()
    for count in (3, 9000):
        with pytest.raises(leaveout.NotFound) as caught:
            client.models()
        message = str(caught.value)
        assert message.startswith(f"the cause: {shown * 3}") and message.endswith(f"{shown * 3}; the way out")
        assert set(message) <= set(f"the cause: {shown}; the way out.")
        assert ("..." in message) == (count > 3)


def test_long_chinese_text_in_each_part_of_a_request(client):
    (frame, labels), long = loans(), "汉字" * 3000
    model = client.register("chinese", loan_pipeline().fit(frame, labels), (frame, labels))
    for status, call in [
        (leaveout.InvalidArgument, lambda: model.scores(frame[:1].assign(job=long))),
        (leaveout.InvalidArgument, lambda: model.scores((frame[:1], [long]))),
        (leaveout.InvalidArgument, lambda: model.scores(frame[:1], measure=long)),
        (leaveout.NotFound, lambda: model.rows(ids=[long])),
        (leaveout.InvalidArgument, lambda: client.model(long)),
    ]:
        with pytest.raises(status, match="汉字"):
            call()


def test_a_token_that_no_header_can_carry_is_refused_at_both_ends(tmp_path):
    with pytest.raises(leaveout.InvalidArgument, match="printable ASCII"):
        leaveout.Client(f"unix:{tmp_path}/none", token="口令")
    with pytest.raises(leaveout.InvalidArgument, match="printable ASCII"), serving(tmp_path, token="口令"):
        pass
