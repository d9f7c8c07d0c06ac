"""The programs that .ci/tools installs, and the chart as Helm renders it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/leaveout"
PATH = os.pathsep.join([str(ROOT / ".tools/programs/bin"), os.environ["PATH"]])


def program(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"{name} is not installed; run .ci/tools")


def run(name, *arguments, fails=False, env=None, **options):
    """Returns what the program printed; or its complaint, if it is meant to fail."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("LEAVEOUT_")}
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        env=inherited | {"PATH": PATH} | (env or {}),
        capture_output=True,
        text=True,
        timeout=60,
        **options,
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


def helm(*arguments, values, **options):
    return run("helm", *arguments, CHART, "--values", "-", input=json.dumps(values), **options)


def by_name(manifests):
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(manifests) if item}


def rendered(values):
    return by_name(helm("template", "--namespace", "ml", "leaveout", values=values))


SHARED = {"accessMode": "ReadWriteMany", "storageClass": "nfs"}
MONITORED = {"serviceMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}}
VARIANTS = {
    "default": {},
    "cpu": {"device": "cpu", "replicas": 2, "store": SHARED},
    "everything": {
        "autoscaling": {"enabled": True},
        "store": SHARED,
        "server": {"memory": 0.5, "maxCalls": 7, "maxUpload": 2, "keepVersions": 3, "logLevel": "warning"},
        "tokens": {"existingSecret": "own-tokens"},
        "tls": {"secret": "own-tls", "clientCASecret": "callers"},
        "redis": {"url": "rediss://localhost:6380/0", "existingSecret": "own-redis", "caSecret": "redis-ca"},
        "monitoring": MONITORED,
        "image": {"pullSecrets": [{"name": "registry"}]},
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "podAnnotations": {"ranks": "ml"},
        "extraEnv": [{"name": "OMP_NUM_THREADS", "value": "1"}],
    },
    "distributed": {
        "distributed": {"enabled": True, "nodes": 3, "ranksPerNode": 4},
        "store": SHARED,
        "monitoring": MONITORED,
    },
}
