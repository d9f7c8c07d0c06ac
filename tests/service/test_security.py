"""Who gets in, and what never gets out."""

import datetime
import ipaddress
import json
import os
from functools import partial

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc

import leaveout
from leaveout.v1 import model_service_pb2 as pb
from leaveout.v1.model_service_pb2_grpc import ModelServiceStub
from leaveout_server.rpc import logs
from leaveout_server.runtime.catalog import Catalog
from leaveout_server.storage.embedded import EmbeddedRedis
from oracle import assert_close
from redises import Redis
from samples import WORKED_QUERY, WORKED_ROWS, WORKED_SCORES, Constant, loan_pipeline, loans
from servers import Process, metric, scrape, serving, wait_until


def certificate(folder, name):
    """Self-signed, so it is its own authority."""
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem, paths = serialization.Encoding.PEM, (folder / f"{name}.pem", folder / f"{name}.key")
    paths[0].write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return paths


def is_healthy(address, service=""):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def worked(client):
    return client.register("m", Constant(), WORKED_ROWS, loss="mse")


def test_tokens_guard_everything_but_health(tmp_path):
    with serving(tmp_path, token="old, new\n", read_token="reader") as (server, _):
        for token in ("old", "new"):
            with leaveout.Client(server.address, token=token) as writer:
                worked(writer)
        for token in (None, "ol", "old, new", " "):
            with leaveout.Client(server.address, token=token) as stranger, pytest.raises(leaveout.Unauthenticated):
                stranger.models()
        with leaveout.Client(server.address, token="reader") as reader:
            assert_close(reader.model("m").scores(WORKED_QUERY), WORKED_SCORES)
            for write in (
                worked,
                lambda c: c.delete("m", all_versions=True),
                lambda c: c.estimate(Constant(), WORKED_ROWS, loss="mse"),
            ):
                with pytest.raises(leaveout.PermissionDenied, match="read-only"):
                    write(reader)
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
            ModelServiceStub(channel).RegisterModel(
                iter([pb.RegisterModelRequest()]), metadata=[("authorization", "Bearer reader")]
            )
        assert caught.value.code() is grpc.StatusCode.PERMISSION_DENIED
        assert is_healthy(server.address)
        assert is_healthy(server.address, "leaveout.v1.InfluenceService")


def test_a_token_of_only_separators_opens_nothing(tmp_path):
    with pytest.raises(leaveout.InvalidArgument, match="empty"), serving(tmp_path, token=" , "):
        pass


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tmp_path, mutual):
    (cert, key), caller, stranger = (certificate(tmp_path, name) for name in ("server", "caller", "stranger"))
    options = {
        "tls_cert": cert,
        "tls_key": key,
        "tls_client_ca": caller[0] if mutual else None,
        "health": "127.0.0.1:0",
    }
    with serving(tmp_path / "store", **options) as (server, _):

        def gets_in(ca_cert=None, cert=None, key=None):
            with leaveout.Client(server.address, ca_cert=ca_cert, cert=cert, key=key, retry_seconds=0) as client:
                try:
                    return client.models() == []
                except leaveout.Unavailable:
                    return False

        assert gets_in(cert, *caller)
        assert gets_in(cert) == gets_in(cert, *stranger) == (not mutual)
        assert not gets_in()
        assert not gets_in(stranger[0], *caller)
        assert is_healthy(server.health_address)
        with leaveout.Client(server.health_address) as client, pytest.raises(leaveout.Unimplemented):
            client.models()


def test_redis_with_a_password_and_tls(tmp_path):
    cert, key = certificate(tmp_path, "redis")
    with Redis(tmp_path, "--requirepass", "hush", tls=(cert, key)) as redis:
        for password, builds, faults in (("hush", 1, False), ("hush", 0, False), ("wrong", 1, True)):
            with serving(tmp_path / "store", redis=redis.url, redis_password=password) as (server, client):
                assert_close(worked(client).scores(WORKED_QUERY), WORKED_SCORES)
                assert metric(server, "leaveout_builds_total") == builds
                refusals = partial(metric, server, "leaveout_redis_faults_total", kind="refused")
                if faults:
                    wait_until(refusals)
                assert bool(refusals()) == faults


def test_local_things_are_closed_to_other_users(tmp_path):
    redis = EmbeddedRedis(2**20)
    with leaveout.local(store=tmp_path / "store") as client:
        for socket in (
            client.address.removeprefix("unix:"),
            redis.url.removeprefix("unix://"),
            tmp_path / "store/lock",
        ):
            assert os.stat(os.path.dirname(socket)).st_mode & 0o077 == 0
    redis.close()


def test_logs_and_metrics_hold_no_secrets_or_rows(tmp_path):
    frame, labels = loans()
    frame = frame.assign(job=frame.job.replace("fixed", "SECRET-job"))
    options = "--token", "SECRET-token", "--redis", f"unix://:SECRET-password@{tmp_path}/none.sock"
    with (
        Process(tmp_path, *options, log=tmp_path / "log") as server,
        leaveout.Client(server.address, token="SECRET-token") as client,
    ):
        model = client.register("m", loan_pipeline().fit(frame, labels), (frame, labels))
        next(model.influence(frame[:1], with_rows=True))
        with pytest.raises(leaveout.InvalidArgument, match="SECRET-query"):
            model.scores(frame[:1].assign(job="SECRET-query"))
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
            metadata = ("authorization", "Bearer SECRET-wrong"), ("x-request-id", "mine-1")
            ModelServiceStub(channel).GetModel(pb.GetModelRequest(), metadata=metadata)
        assert dict(caught.value.trailing_metadata())["x-request-id"] == "mine-1"
        assert "SECRET" not in scrape(server)
    log = (tmp_path / "log").read_text()
    assert "SECRET" not in log
    calls = [line for line in map(json.loads, log.splitlines()) if line["message"] == "call"]
    assert [(x["method"], x["code"]) for x in calls if x["request_id"] == "mine-1"] == [("GetModel", "UNAUTHENTICATED")]
    assert len({line["request_id"] for line in calls}) == len(calls) > 4


def test_an_unexpected_error_is_logged_without_its_text(client, monkeypatch, caplog):
    monkeypatch.setattr(Catalog, "infos", lambda self: int("SECRET-row".strip()))
    with pytest.raises(leaveout.Internal, match="ValueError; its log has request") as caught:
        client.models()
    line = logs._Lines(as_json=True).format(next(record for record in caplog.records if record.exc_info))
    assert "SECRET" not in line + str(caught.value)
    assert json.loads(line)["request_id"] in str(caught.value)
    assert "test_security.py" in line
