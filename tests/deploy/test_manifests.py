"""What the chart, the Compose files and the Dockerfile say, held against the server's real options."""

import json
import re

import pytest
from torch.distributed.run import parse_args

from deploy.programs import CHART, ROOT, SHARED, VARIANTS, helm, rendered, run
from leaveout.cli.serve import serve

OPTIONS = {option.envvar for option in serve.params}


@pytest.fixture(scope="module")
def charts():
    return {variant: rendered(values) for variant, values in VARIANTS.items()}


def pod(chart):
    return (chart.get(("Deployment", "leaveout")) or chart["StatefulSet", "leaveout"])["spec"]["template"]["spec"]


def container(chart):
    return pod(chart)["containers"][0]


def environment(chart):
    return {variable["name"]: variable.get("value") for variable in container(chart)["env"]}


def launch(chart):
    """The third pod's command, as torchrun reads it."""
    return parse_args([word.replace("$(POD_INDEX)", "2") for word in container(chart)["command"][1:]])


def ours(names):
    return {name for name in names if name.startswith("LEAVEOUT_")}


def test_the_chart_lints():
    assert "0 chart(s) failed" in helm("lint", "--strict", values=VARIANTS["everything"])


def test_the_chart_sets_only_real_options(charts):
    used = ours(name for chart in charts.values() for name in environment(chart))
    assert used <= OPTIONS
    assert {"LEAVEOUT_MAX_UPLOAD", "LEAVEOUT_TLS_CLIENT_CA", "LEAVEOUT_REDIS_PASSWORD"} <= used
    assert not any(pod(chart)["enableServiceLinks"] for chart in charts.values())


def test_the_server_reads_the_values_as_given(charts, monkeypatch):
    for name, value in environment(charts["everything"]).items():
        if value and not name.startswith("LEAVEOUT_TLS"):
            monkeypatch.setenv(name, value)
    read = serve.make_context("serve", []).params
    expected = {"memory": 0.5, "max_calls": 7, "max_upload": 2, "keep_versions": 3, "log_level": "warning"}
    assert expected.items() <= read.items()
    assert read["health"] == f"0.0.0.0:{container(charts['everything'])['readinessProbe']['grpc']['port']}"
    assert pod(charts["everything"])["terminationGracePeriodSeconds"] > read["drain_seconds"] + 5


def test_every_path_is_on_a_volume(charts):
    paths = re.findall(r"/(?:etc|var)/[^\"]+", json.dumps(environment(charts["everything"])))
    mounts = tuple(f"{mount['mountPath']}/" for mount in container(charts["everything"])["volumeMounts"])
    assert len(paths) == 6 and all(path.startswith(mounts) for path in paths)


def test_the_caches_disk_is_requested(charts):
    assert environment(charts["default"])["LEAVEOUT_CACHE_SIZE"] == "8"
    assert container(charts["default"])["resources"]["requests"]["ephemeral-storage"] == "9Gi"
    assert container(rendered({"server": {"cacheSize": "0.5"}}))["resources"]["requests"]["ephemeral-storage"] == "2Gi"


def test_a_gpu_is_requested_for_each_rank(charts):
    gpus = {variant: container(chart)["resources"]["limits"].get("nvidia.com/gpu") for variant, chart in charts.items()}
    assert gpus == {"default": 1, "cpu": None, "everything": 1, "distributed": 4}
    assert container(charts["cpu"])["image"].endswith("-cpu")


def test_only_the_first_pod_of_a_group_is_called(charts):
    chart = charts["distributed"]
    third = launch(chart)
    assert (third.nnodes, third.node_rank, third.nproc_per_node) == ("3", 2, "4")
    assert third.no_python and [third.training_script, *third.training_script_args] == ["leaveout", "serve"]
    group = chart["StatefulSet", "leaveout"]["spec"]
    assert group["replicas"] == 3 and third.master_addr == f"leaveout-0.{group['serviceName']}"
    assert chart["Service", group["serviceName"]]["spec"]["publishNotReadyAddresses"]
    for service in ("leaveout", "leaveout-metrics"):
        assert chart["Service", service]["spec"]["selector"]["statefulset.kubernetes.io/pod-name"] == "leaveout-0"


def test_ranks_of_two_releases_do_not_meet(charts):
    upgraded = rendered(VARIANTS["distributed"] | {"image": {"tag": "next"}})
    assert launch(upgraded).master_port != launch(charts["distributed"]).master_port


def test_empty_lists_of_peers_leave_only_the_group():
    chart = rendered(VARIANTS["distributed"] | {"networkPolicy": {"callers": [], "scrapers": []}})
    group = chart["StatefulSet", "leaveout"]["spec"]["selector"]
    assert chart["NetworkPolicy", "leaveout"]["spec"]["ingress"] == [{"from": [{"podSelector": group}]}]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replicas": 2}, "must be ReadWriteMany"),
        ({"autoscaling": {"enabled": True}}, "must be ReadWriteMany"),
        ({"distributed": {"enabled": True}}, "must be ReadWriteMany"),
        ({"distributed": {"enabled": True}, "store": SHARED, "replicas": 2}, "leave replicas at 1"),
        ({"distributed": {"enabled": True}, "networkPolicy": {"enabled": False}}, "needs networkPolicy.enabled"),
        ({"tls": {"clientCASecret": "callers"}}, "needs tls.secret"),
        ({"redis": {"url": "redis://:secret@localhost"}}, "redis.existingSecret"),
        ({"redis": {"caSecret": "redis-ca"}}, "rediss://"),
        ({"monitoring": {"alerts": True}}, "needs monitoring.serviceMonitor"),
        ({"server": {"maxCall": 3}}, "maxCall"),
    ],
)
def test_values_that_cannot_work_are_refused(values, complaint):
    assert complaint in helm("template", "leaveout", values=values, fails=True)


def test_compose_needs_a_token_and_publishes_only_on_loopback():
    command = "docker-compose", "--env-file", "/dev/null", "-f", ROOT / "deploy/compose.yaml"
    secrets = {"LEAVEOUT_REDIS_PASSWORD": "password"}
    assert "LEAVEOUT_TOKEN" in run(*command, "config", env=secrets, fails=True)
    for device, overlay in (("cpu", ()), ("cuda", ("-f", ROOT / "deploy/compose.gpu.yaml"))):
        config = run(*command, *overlay, "config", "--format", "json", env=secrets | {"LEAVEOUT_TOKEN": "token"})
        server, redis = map(json.loads(config)["services"].get, ("server", "redis"))
        assert server["build"]["args"] == {"DEVICE": device} | ({"CUDA": ""} if overlay else {})
        assert {volume["target"] for volume in server["volumes"]} == {"/var/lib/leaveout", "/var/tmp"}
        assert server["environment"].keys() <= OPTIONS
        assert {port["host_ip"] for port in server["ports"]} == {"127.0.0.1"}
        assert "ports" not in redis and server["environment"]["LEAVEOUT_REDIS_PASSWORD"] in redis["command"]


def test_the_dockerfile_lints_and_sets_only_real_options():
    assert set() < set(re.findall(r"LEAVEOUT_\w+", (ROOT / "Dockerfile").read_text())) <= OPTIONS
    assert run("hadolint", ROOT / "Dockerfile") == ""


@pytest.mark.parametrize(
    ("arguments", "installed"),
    [
        ({}, "torch==9"),
        ({"CUDA": "cu126"}, "/whl/cu126 torch==9+cu126"),
        ({"DEVICE": "cpu"}, "/whl/cpu torch==9+cpu"),
        ({"CUDA": "12.6"}, None),
        ({"DEVICE": "cpu", "CUDA": "cu126"}, None),
    ],
    ids=str,
)
def test_build_arguments_choose_the_build_of_torch(arguments, installed):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    defaults = [f": ${{{name}:={value}}}" for name, value in re.findall(r"^ARG (\w+)=(.*)", text, re.MULTILINE)]
    script = "\n".join(['pip() { echo "$@"; }', *defaults, *re.findall(r"^RUN (case .*)", text, re.MULTILINE)])
    printed = run("sh", "-c", script, env={"DEVICE": "", "CUDA": "", "TORCH": "9"} | arguments, fails=not installed)
    assert printed.strip().endswith(installed or "only for cuda")


def test_the_image_has_a_redis_and_looks_for_the_driver_where_gke_mounts_it():
    last_stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert re.search(r"apt-get install .* redis-server", last_stage)
    assert "/usr/local/nvidia/lib64" in re.findall(r"LD_LIBRARY_PATH=(\S+)", last_stage)[0].split(":")


def test_image_tags_follow_the_package():
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert f"appVersion: {version}\n" in (CHART / "Chart.yaml").read_text()
    for file in ("compose.yaml", "compose.gpu.yaml"):
        assert f"image: leaveout:{version}" in (ROOT / "deploy" / file).read_text()
