"""The chart on a real API server. It has no nodes, so pods are admitted but never run."""

import base64
import json
import secrets
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from deploy.programs import SHARED, VARIANTS, helm, program, run


class Cluster:
    def __init__(self, folder, port):
        self.url, self.token = f"https://127.0.0.1:{port}", secrets.token_hex()
        self.authority, config = folder / "apiserver.crt", folder / "kubeconfig"
        # Helm sees only this cluster, whatever the developer's own settings say.
        self.flags = "--kubeconfig", config, "--kube-context", "test", "--kube-apiserver", self.url
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        settings = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        config.write_text(json.dumps(settings))
        config.chmod(0o600)

    def call(self, path, body=None, method=None):
        secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.authority))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        try:
            with opener.open(request, timeout=20) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def ok(self, *arguments):
        status, reply = self.call(*arguments)
        assert status < 300, reply
        return reply

    def helm(self, namespace, values, **options):
        return helm("upgrade", "--install", *self.flags, "--namespace", namespace, "leaveout", values=values, **options)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def stand_in(kind):
    """The Prometheus Operator's kinds, without its schemas."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    etcd, apiserver, _ = map(program, ("etcd", "kube-apiserver", "helm"))
    folder = tmp_path_factory.mktemp("cluster")
    port, *others = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{other}" for other in others)
    cluster = Cluster(folder, port)
    (folder / "tokens.csv").write_text(f"{cluster.token},admin,1,system:masters\n")
    key = ec.generate_private_key(ec.SECP256R1())
    (folder / "accounts.key").write_bytes(
        key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    )
    commands = {
        etcd: f"""--data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}
            --heartbeat-interval=20 --election-timeout=200""",
        apiserver: f"""--etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-account-issuer=https://localhost --service-account-key-file=accounts.key
            --service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.96.0.0/24
            --endpoint-reconciler-type=none --allow-privileged""",
    }
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "w"))
        for binary, flags in commands.items():
            process = stack.enter_context(subprocess.Popen([binary, *flags.split()], cwd=folder, stderr=log))
            stack.callback(process.kill)
        deadline = time.monotonic() + 60
        while True:
            with suppress(OSError):
                if cluster.call("/apis/networking.k8s.io/v1/servicecidrs/kubernetes")[0] == 200:
                    break
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            time.sleep(0.1)
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.ok("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", stand_in(kind))
        yield cluster


@pytest.fixture
def namespace(cluster):
    metadata = {"generateName": "test-", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    name = cluster.ok("/api/v1/namespaces", {"metadata": metadata})["metadata"]["name"]
    cluster.ok(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
    return name


@pytest.mark.parametrize("variant", VARIANTS)
def test_pods_are_admitted_as_restricted(cluster, namespace, variant):
    cluster.helm(namespace, VARIANTS[variant])
    workloads = [
        item
        for kind in ("deployments", "statefulsets")
        for item in cluster.ok(f"/apis/apps/v1/namespaces/{namespace}/{kind}")["items"]
    ]
    assert len(workloads) == (1 if variant == "everything" else 2)
    for workload in workloads:
        # The level is enforced on pods only, and there is no controller here to make them.
        pod, pods = workload["spec"]["template"], f"/api/v1/namespaces/{namespace}/pods"
        pod["metadata"]["generateName"] = "pod-"
        cluster.ok(pods, pod)
        pod["spec"]["containers"][0]["securityContext"] |= {"privileged": True, "allowPrivilegeEscalation": True}
        status, refusal = cluster.call(pods, pod)
        assert status == 403 and 'violates PodSecurity "restricted' in refusal["message"]


def test_secrets_outlive_upgrades_and_the_store_outlives_the_release(cluster, namespace):
    here = f"/api/v1/namespaces/{namespace}"

    def held():
        return (
            cluster.ok(f"{here}/secrets/leaveout-tokens")["data"] | cluster.ok(f"{here}/secrets/leaveout-redis")["data"]
        )

    cluster.helm(namespace, {"store": SHARED})
    first = held()
    assert first.keys() == {"token", "read-token", "password"} and len(set(first.values())) == 3
    cluster.helm(namespace, {"store": SHARED, "replicas": 2})
    assert cluster.ok(f"/apis/apps/v1/namespaces/{namespace}/deployments/leaveout")["spec"]["replicas"] == 2
    assert held() == first

    rotated = cluster.ok(f"{here}/secrets/leaveout-tokens")
    rotated["data"]["token"] = base64.b64encode(b"old,new").decode()
    cluster.ok(f"{here}/secrets/leaveout-tokens", rotated, "PUT")
    cluster.helm(namespace, {"store": SHARED})
    assert held() == first | rotated["data"]

    run("helm", "uninstall", *cluster.flags, "--namespace", namespace, "leaveout")
    assert cluster.call(f"{here}/secrets/leaveout-tokens")[0] == 404
    assert "deletionTimestamp" not in cluster.ok(f"{here}/persistentvolumeclaims/leaveout-store")["metadata"]


def test_an_existing_claim_is_judged_by_its_own_access_mode(cluster, namespace):
    for mode in ("ReadWriteOnce", "ReadWriteMany"):
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        claim = {"metadata": {"name": mode.lower()}, "spec": spec}
        cluster.ok(f"/api/v1/namespaces/{namespace}/persistentvolumeclaims", claim)
    values = {"replicas": 2, "store": SHARED | {"existingClaim": "readwriteonce"}}
    assert "must be ReadWriteMany" in cluster.helm(namespace, values, fails=True)
    assert "deployed" in cluster.helm(namespace, {"replicas": 2, "store": {"existingClaim": "readwritemany"}})
