"""The main paths on the lowest versions that pyproject.toml allows. `make test-lowest` installs those and runs this."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image
from sklearn.linear_model import LogisticRegression

import leaveout
from servers import COMMAND, metric
from texts import classifier, language_model, moods, sentences, tokenizer

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PLAIN_PYTHON = Path(sys.prefix).with_name("client") / "bin/python"


def output(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def client(remote):
    with leaveout.Client(remote.address) as client:
        yield client


@pytest.mark.parametrize(
    ("python", "extras"),
    [(sys.executable, ["server", "text", "images", "demo"]), (PLAIN_PYTHON, [])],
    ids=["all", "plain"],
)
def test_each_lower_bound_is_what_is_installed(python, extras):
    """A resolver quietly passes over a version that conflicts with another, which would then never be tried."""
    lines = PROJECT["dependencies"] + [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    bounds = {}
    for required in map(Requirement, lines):
        if required.name != "leaveout":
            (bound,) = (Version(x.version) for x in required.specifier if x.operator == ">=")
            bounds[required.name] = max(bound, bounds.get(required.name, bound))
    script = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
    assert dict(zip(bounds, map(Version, output(python, "-c", script, *bounds).split()), strict=True)) == bounds


def test_an_estimator_with_class_weights_matches_its_refit(client, remote):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(200, 3)), random.uniform(0.5, 2, 200)
    y = (x[:, 0] + random.normal(size=200) > 1).astype(int)

    def fit(rows):
        estimator = LogisticRegression(class_weight={0: 1, 1: 3}, solver="newton-cholesky", tol=1e-12)
        return estimator.fit(x[rows], y[rows], weights[rows])

    whole, rest = fit(slice(None)), fit(slice(20, None))
    model = client.register("weighted", whole, (x, y), weights=weights)
    change = rest.decision_function(x[:3]) - whole.decision_function(x[:3])
    np.testing.assert_allclose(model.without(range(20), x[:3], measure=leaveout.Output(0)).change, change, rtol=1e-3)
    assert metric(remote, "leaveout_redis_up") == 1 and metric(remote, "leaveout_redis_faults_total") == 0


def test_a_module_finds_the_row_that_taught_it_and_the_plain_client_agrees(client):
    x = torch.randn(60, 1, 4, 4)
    y = torch.randint(3, (60,))
    module = torch.nn.Sequential(torch.nn.Conv2d(1, 8, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(32, 3))
    optimiser = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(x), y).backward()
        optimiser.step()
    model = client.register("module", module, (x, y), loss="cross_entropy", curvature="ekfac")
    scores = model.scores((x[:10], y[:10]))
    assert (scores.argmax(1) == np.arange(10)).mean() >= 0.8

    script = f"""
import leaveout, numpy as np
query = np.array({x[:1].tolist()}, "float32"), np.array({y[:1].tolist()})
print(leaveout.Client({client.address!r}).model("module").scores(query)[0].tolist())
"""
    plain = json.loads(output(PLAIN_PYTHON, "-c", script))
    np.testing.assert_allclose(plain, scores[0], atol=1e-4 * abs(scores[0]).max())


def test_a_peft_model_on_chats_gives_its_own_loss(client):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    module, texts = peft.get_peft_model(language_model(), config).eval(), sentences(30)
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "ok"}] for text in texts]
    model = client.register("chats", module, chats, loss="causal_lm", tokenizer=tokenizer())
    assert len(next(model.influence(chats[:1], top_k=3)).rows) == 3

    tokens = tokenizer()("the tea is good", return_tensors="pt")["input_ids"]
    own = module(input_ids=tokens, labels=tokens).loss.item() * (tokens.numel() - 1)
    assert next(model.influence(["the tea is good"])).value == pytest.approx(own, rel=1e-4)


def test_the_command_line_registers_an_adapter_with_parquet(client, tmp_path):
    classifier().save_pretrained(tmp_path / "base")
    base = type(classifier()).from_pretrained(tmp_path / "base")
    module = peft.get_peft_model(base, peft.LoraConfig("SEQ_CLS", r=2, init_lora_weights=False)).eval()
    for part in (module, tokenizer()):
        part.save_pretrained(tmp_path / "adapter")
    texts = sentences(30)
    pq.write_table(pa.table({"review": texts, "mood": moods(texts)}), rows := tmp_path / "rows.parquet")
    options = "--text", "review", "--label", "mood", "--address", client.address
    output(COMMAND, "register", "cli", tmp_path / "adapter", "--train", rows, *options)
    first = json.loads(output(COMMAND, "influence", "cli", "--queries", rows, "--json", *options).splitlines()[0])
    logits = module(**tokenizer()(texts[:1], return_tensors="pt")).logits[0]
    assert first["value"] == pytest.approx(-logits.log_softmax(0)[int(moods(texts)[0] == "glad")].item(), rel=1e-4)


def test_the_demo(tmp_path):
    assert "a real refit gives" in output(COMMAND, "demo", "--picture", tmp_path / "demo.png")
    assert Image.open(tmp_path / "demo.png").format == "PNG"
