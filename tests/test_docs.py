"""The manual's examples run, and the names that it shows exist."""

import dataclasses
import inspect
import re
import shlex
from pathlib import Path
from typing import get_args

import grpc
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from google.protobuf.json_format import Parse
from sklearn.datasets import load_iris

import leaveout
from leaveout.arguments import RegisterOptions
from leaveout.cli import main
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub
from samples import logistic
from texts import classifier, sentences, tokenizer

ROOT = Path(__file__).parent.parent


def code_of(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def invented_loans(count=4454):
    """With the real file's size, and the columns that the how-to names."""
    random = np.random.default_rng(0)
    loans = pd.DataFrame(random.lognormal(size=(count, 5)), columns=["Income", "Assets", "Debt", "Amount", "Price"])
    good = np.log(loans.Income / loans.Debt) + random.logistic(size=count) > 0
    return loans.assign(Home=random.choice(["rent", "owner"], count), Status=np.where(good, "good", "bad"))


@pytest.mark.filterwarnings("error::leaveout.NotAtOptimumWarning")
@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/data.md", "docs/how-to.md"])
def test_python_examples(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invented_loans().to_csv("credit.csv", index=False)
    exec(code_of(page, "python"), {})
    assert "score" in capsys.readouterr().out


def test_command_line_examples(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, texts = classifier(longest=128), sentences(40)
    module.config.id2label = {0: "other", 1: "great"}
    for part in (module, tokenizer()):
        part.save_pretrained("fine-tuned")
    reviews = pd.DataFrame({"review": texts, "score": ["great" if "good" in text else "other" for text in texts]})
    reviews.to_csv("reviews.csv")
    reviews[:2].to_csv("wrong.csv")
    for line in code_of("docs/cli.md", "sh").splitlines():
        result = CliRunner().invoke(main, [*shlex.split(line)[1:], "--address", client.address])
        assert result.exit_code == 0, (line, result.output)
    assert len(pd.read_csv("suspects.csv")) == len(texts)
    assert texts[0] in Path("reviews.html").read_text()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles], page.name


def test_json_examples(remote):
    iris = load_iris()
    train = iris.data, iris.target_names[iris.target]
    with leaveout.Client(remote.address) as client:
        client.register("iris", logistic().fit(*train), train)
    examples = re.findall(r"-d '(.*?)' \S+ \S+/(\w+)", (ROOT / "docs/grpc.md").read_text(), re.DOTALL)
    with grpc.insecure_channel(remote.address) as channel:
        stub = InfluenceServiceStub(channel)
        (top,), (effect,) = (
            getattr(stub, call)(Parse(body, getattr(pb, f"{call}Request")())) for body, call in examples
        )
    assert 83 in top.results[0].rows  # the query is that row
    assert effect.group.change[0] > 0


def test_every_name_of_the_package_that_the_docs_show_exists():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    # The architecture page names modules, and `leaveout.v1` is the protos' package.
    text = "".join(page.read_text() for page in pages if page.name != "architecture.md")
    errors = re.findall(r"`([A-Z]\w+)`", (ROOT / "docs/python.md").read_text().partition("## Errors")[2])
    shown = {*re.findall(r"(?<![\w/.-])leaveout\.(\w+)", text), *re.findall(r"`(\w+Warning)`", text), *errors} - {"v1"}
    assert {"local", "Images", "NoteWarning", "DataLoss"} <= shown
    assert shown <= set(leaveout.__all__)
    assert all(getattr(leaveout, name).__name__ == name for name in leaveout.__all__)


def has_field(kind, name):
    return name in kind.__dataclass_fields__ or hasattr(kind, name)


def test_every_call_and_result_field_in_the_python_manual_exists():
    manual = (ROOT / "docs/python.md").read_text()
    owners = {"leaveout": [leaveout], "client": [leaveout.Client, leaveout.AsyncClient]}
    owners["model"] = [leaveout.Model, leaveout.AsyncModel]
    calls = re.findall(r"^\| `(leaveout|client|model)\.(\w+)\((.*?)\)` \| (.*) \|$", manual, re.MULTILINE)
    checked = set()
    for owner, name, arguments, returns in calls:
        call, *_ = (getattr(each, name) for each in owners[owner])
        signature = inspect.signature(call)
        assert set(re.findall(r"(\w+)=", arguments)) <= set(signature.parameters), name
        result = next(iter(get_args(signature.return_annotation)), signature.return_annotation)
        if owner == "model" and dataclasses.is_dataclass(result):
            fields = set(re.findall(r"`(\w+)[`(]", returns)) - set(signature.parameters)
            assert [field for field in fields if not has_field(result, field)] == [], name
            checked |= fields
    assert {"rescored", "loo_output", "parameter_change", "suggested", "flipped", "slope", "save"} <= checked

    options = re.search(r"\| Argument \| Meaning \|\n(.*?)\n\n", manual, re.DOTALL)[1]
    named = {name for line in options.splitlines() for name in re.findall(r"`(\w+)`", line.split("|")[1])}
    assert named == set(inspect.signature(leaveout.Client.register).parameters) - {"self"}
    info = re.findall(r"`(\w+)`", re.search(r"^`model.info` has (.*?)\.\s", manual, re.DOTALL | re.MULTILINE)[1])
    kinds = leaveout.ModelInfo, leaveout.InputInfo, leaveout.Plan
    assert [name for name in info if not any(has_field(kind, name) for kind in kinds)] == []


def test_estimate_has_the_options_and_defaults_of_register():
    own = inspect.signature(leaveout.Client.register).parameters.values()
    defaults = {x.name: x.default for x in own if x.kind is x.KEYWORD_ONLY and x.name != "wait"}
    assert defaults == vars(RegisterOptions())
