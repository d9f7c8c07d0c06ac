"""The server as other services and operators meet it."""

import os
import subprocess

import grpc
import psutil
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from PIL import Image
from sklearn.linear_model import Ridge

import leaveout
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub
from oracle import assert_close
from samples import WORKED_QUERY, WORKED_ROWS, WORKED_SCORES, Constant, regression
from servers import COMMAND, Process, metric, wait_until


@pytest.fixture
def stub(remote):
    with leaveout.Client(remote.address) as client:
        client.register("stubs", Constant(), WORKED_ROWS, loss="mse", ids=["zero", "one", "five"])
    with grpc.insecure_channel(remote.address) as channel:
        yield InfluenceServiceStub(channel)


def ask(method, request, body):
    return [MessageToDict(reply) for reply in method(ParseDict({"model": {"name": "stubs"}} | body, request))]


JSON_QUERY = {"inputs": {"input": {"values": [0]}}, "targets": {"values": [0]}}


def test_every_question_can_be_asked_in_plain_json(stub):
    (reply,) = ask(stub.ScoreInfluence, pb.ScoreInfluenceRequest(), {"queries": JSON_QUERY})
    (result,) = reply["results"]
    assert (reply["provenance"]["regime"], reply["provenance"]["measure"]) == ("REGIME_OPTIMUM", "loss")
    assert (result["rows"], result["ids"]["strings"], result["value"]) == (["2", "0", "1"], ["five", "zero", "one"], 4)
    assert_close(result["scores"], [-4, 8 / 3, 4 / 3])

    body = {"queries": JSON_QUERY, "allScores": True, "measure": {"output": 0}}
    assert_close(
        ask(stub.ScoreInfluence, pb.ScoreInfluenceRequest(), body)[0]["results"][0]["scores"], [2 / 3, 1 / 3, -1]
    )

    rows, summary = ask(stub.ApproxLeaveOneOut, pb.ApproxLeaveOneOutRequest(), {})
    assert_close(rows["rows"]["looLoss"], [9, 2.25, 20.25])
    assert summary["summary"]["meanLooLoss"] == pytest.approx(10.5)

    body = {"rows": {"rows": [2]}, "group": {"queries": JSON_QUERY, "parameterChange": True}}
    group, parameter = ask(stub.ApproxLeaveOneOut, pb.ApproxLeaveOneOutRequest(), body)
    assert_close(group["group"]["change"], [-3.75])
    assert_close(parameter["parameter"]["change"]["values"], [-1.5])


@pytest.mark.parametrize(
    "tensor",
    [
        {"values": [0], "shape": [2, 1]},
        {"values": [0], "shape": [-1, -1]},
        {"values": [0], "integers": [0]},
        {"packed": "AAAA"},
        {"packed": "AAAA", "dtype": "D_TYPE_FLOAT32"},
        {"strings": ["zero"]},
        {},
    ],
    ids=str,
)
def test_a_malformed_tensor_is_an_invalid_argument(stub, tensor):
    with pytest.raises(grpc.RpcError) as caught:
        ask(stub.ScoreInfluence, pb.ScoreInfluenceRequest(), {"queries": {"inputs": {"input": tensor}}})
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_responses_stay_near_one_mebibyte(remote, stub):
    x, y = regression(120_000, 1)
    with leaveout.Client(remote.address) as client:
        client.register("long", Ridge().fit(x, y), (x, y), ids=[f"{'row ' * 10}{n}" for n in range(len(y))])
    body = {"model": {"name": "long"}, "queries": {"inputs": {"input": {"values": [0, 1, 2]}}}, "topK": 10**6}
    for replies in (
        stub.ScoreInfluence(ParseDict(body, pb.ScoreInfluenceRequest())),
        stub.ScoreInfluence(ParseDict(body | {"allScores": True}, pb.ScoreInfluenceRequest())),
        stub.ApproxLeaveOneOut(ParseDict({"model": {"name": "long"}}, pb.ApproxLeaveOneOutRequest())),
    ):
        sizes = [reply.ByteSize() for reply in replies]
        assert max(sizes) < 1.1 * 2**20 < sum(sizes)


def test_reflection_and_metrics(remote, stub):
    with grpc.insecure_channel(remote.address) as channel:
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert {"leaveout.v1.InfluenceService", "leaveout.v1.ModelService", "grpc.health.v1.Health"} <= set(services)

    names = {
        "grpc_server_started_total": {"grpc_method": "ScoreInfluence"},
        "grpc_server_handled_total": {"grpc_method": "ScoreInfluence", "grpc_code": "OK"},
        "grpc_server_handling_seconds_count": {"grpc_method": "ScoreInfluence"},
        "leaveout_stage_seconds_count": {"stage": "score"},
        "leaveout_cache_lookups_total": {"tier": "device", "result": "hit"},
    }
    before = [metric(remote, name, **labels) for name, labels in names.items()]
    ask(stub.ScoreInfluence, pb.ScoreInfluenceRequest(), {"queries": JSON_QUERY})
    assert [metric(remote, name, **labels) - 1 for name, labels in names.items()] == before
    assert (
        0
        < metric(remote, "leaveout_device_memory_bytes", use="models")
        < metric(remote, "leaveout_device_memory_bytes", use="budget")
    )


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LEAVEOUT_LISTEN": "0.0.0.0:0"}, "set --token"),
        ({"LEAVEOUT_DEVICE": "cuda:99"}, "there is no cuda:99"),
        ({"LEAVEOUT_REDIS": "localhost:6379"}, "must look like redis://"),
        ({}, "check that the port is free"),
    ],
)
def test_bad_settings_stop_the_server_with_a_message(tmp_path, remote, variables, message):
    settings = {"LEAVEOUT_STORE": str(tmp_path), "LEAVEOUT_LISTEN": remote.address} | variables
    result = subprocess.run(
        [COMMAND, "serve", "--metrics", ""], env=os.environ | settings, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_the_embedded_redis_ends_with_a_killed_server(tmp_path):
    with Process(tmp_path) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert any("-server" in child.name() for child in children)
        server.process.kill()
        wait_until(lambda: all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children))


def test_local_is_private_and_cleans_up():
    with leaveout.local() as client:
        folder = os.path.dirname(client.address.removeprefix("unix:"))
        assert os.stat(folder).st_mode & 0o077 == 0
        model = client.register("m", Constant(), WORKED_ROWS, loss="mse")
        assert_close(model.scores(WORKED_QUERY), WORKED_SCORES)
    assert not os.path.exists(folder)
    with pytest.raises(leaveout.FailedPrecondition, match="closed"):
        model.scores(WORKED_QUERY)


def test_the_demo_predicts_its_refit_on_a_machine_without_redis(tmp_path):
    bare = os.environ | {"PATH": str(tmp_path)}
    result = subprocess.run([COMMAND, "demo"], cwd=tmp_path, env=bare, capture_output=True, text=True, check=True)
    trained, predicted, real = (float(line.split()[-1]) for line in result.stdout.split("loss\n")[-1].splitlines()[:3])
    assert predicted == pytest.approx(real, rel=1e-4)
    assert real < trained / 2
    assert result.stderr == ""
    assert Image.open(tmp_path / "leaveout-demo.png").format == "PNG"
