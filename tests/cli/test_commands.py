"""The command line gives the Python client's answers."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from PIL import Image
from sklearn.linear_model import Ridge

from leaveout.cli import main
from oracle import assert_close
from samples import loan_pipeline, loans
from texts import classifier, language_model, moods, sentences, tokenizer

TEXTS = ["=cmd|' /C calc'!A0 good", "\x1b[2J\u202ebad\x07", "-1 tea", *sentences(37)]


@pytest.fixture(scope="module")
def run(client):
    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, [*map(str, arguments), "--address", client.address], catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return result.stderr if fails else result.stdout

    return run


def write(path, header, *columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *zip(*columns, strict=True)])
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory, run):
    torch.manual_seed(0)
    folder, module = tmp_path_factory.mktemp("saved"), classifier()
    module.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    train = write(folder / "train.csv", ["Review", "Mood"], TEXTS, [mood.title() for mood in moods(TEXTS)])
    assert "ready" in run("register", "cli", folder, "--train", train, "--text", "review", "--label", "mood")
    return folder, module, train


def test_a_registered_file_answers_as_python_does(client, run, saved):
    model = client.register("python", saved[1], (TEXTS, moods(TEXTS)), loss="cross_entropy", tokenizer=tokenizer())
    lines = run("influence", "cli", "--queries", saved[2], "--text", "review", "--label", "mood", "--json").splitlines()
    for line, top in zip(map(json.loads, lines), model.influence((TEXTS, moods(TEXTS))), strict=True):
        assert_close(line["scores"], top.scores)
        assert line["ids"] == [f"line {row + 2}" for row in line["rows"]]
        assert line["data"]["columns"]["text"] == [TEXTS[row] for row in line["rows"]]
    assert_close(
        json.loads(run("loo", "cli", "--rows", "1,5-7", "--json"))["loo_loss"],
        model.leave_one_out([1, 5, 6, 7]).loo_loss,
    )
    together = run("loo", "cli", "--rows", "1,5", "--query", "good tea", "--target", "GLAD", "--json")
    assert_close(json.loads(together)["change"], model.without([1, 5], (["good tea"], ["glad"])).change)
    assert json.loads(run("suspects", "cli", "--top-k", 3, "--json"))["rows"] == model.suspects(3).rows.tolist()
    assert json.loads(run("rows", "cli", "--id", "line 4", "--json"))["columns"]["text"] == ["-1 tea"]


def test_text_stays_text(run, saved):
    arguments = "influence", "cli", "--query", "good", "--rows", "0-2"
    table = run(*arguments)
    assert all(line.isprintable() for line in table.splitlines())
    assert "\\x1b[2J\\u202ebad\\x07" in table
    lines = sorted(csv.DictReader(io.StringIO(run(*arguments, "--csv", "-"))), key=lambda line: line["row"])
    assert [line["text"] for line in lines] == [f"'{TEXTS[0]}", "\\x1b[2J\\u202ebad\\x07", "'-1 tea"]
    assert all(np.isfinite(float(line["score"])) for line in lines)


@pytest.mark.parametrize(
    ("text", "mood", "message"),
    [
        ("ok", "happy", "'happy', in the column 'mood' on line 3 of"),
        ("ok", "", "in the column 'mood' on line 3 of"),
        (" ", "sad", "in the column 'review' on line 3"),
        ("ok " * 20, "sad", "training row 1 (line 3 of"),
    ],
)
def test_a_bad_record_is_named_with_its_line(run, saved, tmp_path, text, mood, message):
    train = write(tmp_path / "bad.csv", ["review", "mood"], ["ok", text], ["sad", mood])
    assert message in run(
        "register", "bad", saved[0], "--train", train, "--text", "review", "--label", "mood", fails=True
    )


def test_a_model_that_is_not_whole_is_refused(run, saved, tmp_path):
    saved[1].bert.save_pretrained(tmp_path / "bare")
    saved[1].save_pretrained(tmp_path / "mute")
    for name, message in (("bare", "not a classifier"), ("mute", "has no tokenizer")):
        assert message in run("register", "bad", tmp_path / name, "--train", saved[2], "--label", "mood", fails=True)


def test_an_adapter_with_json_lines(client, run, tmp_path):
    language_model().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=1, init_lora_weights=False, fan_in_fan_out=True)
    adapted = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    adapted.save_pretrained(tmp_path / "lora")
    rows = [{"text": text, "answer": " fresh cake"} for text in sentences(9)]
    (train := tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    info = json.loads(run("register", "lora", tmp_path / "lora", "--train", train, "--completion", "answer", "--json"))
    assert info["parameters"] == 4 + 12
    model = client.register(
        "python", adapted, (sentences(9), [" fresh cake"] * 9), loss="causal_lm", tokenizer=tokenizer()
    )
    answer = json.loads(run("influence", "lora", "--query", "tea", "--target", " is ok", "--json"))
    assert_close(answer["scores"], next(model.influence((["tea"], [" is ok"]))).scores)


def test_a_folder_of_images(run, tmp_path):
    sizes = {"embedding_size": 2, "hidden_sizes": [2], "depths": [1], "layer_type": "basic"}
    hf.ResNetForImageClassification(hf.ResNetConfig(id2label={0: "dog", 1: "cat"}, **sizes)).save_pretrained(tmp_path)
    hf.ConvNextImageProcessor(size={"shortest_edge": 12}).save_pretrained(tmp_path)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(6, 20, 16, 3), dtype=np.uint8)):
        (path := tmp_path / "pets" / ("Cat", "dog")[number % 2] / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(path)
    assert json.loads(run("register", "pets", tmp_path, "--train", tmp_path / "pets", "--json"))["classes"] == [
        "dog",
        "cat",
    ]
    answer = json.loads(run("influence", "pets", "--query", path, "--target", "dog", "--select", "positive", "--json"))
    assert answer["scores"][answer["ids"].index(str(path))] > 0
    assert answer["data"]["targets"] == [key.split("/")[-2].lower() for key in answer["ids"]]


def test_a_table_is_asked_about_from_a_file(client, run, tmp_path):
    frame, labels = loans()
    model, (queries, targets) = (
        client.register("table", loan_pipeline().fit(frame, labels), (frame, labels)),
        loans(20, 1),
    )
    queries.assign(home=queries.home.str.upper(), y=targets).to_csv(path := tmp_path / "q.csv", sep=";", na_rep="NA")
    asked = "--queries", path, "--label", "y"
    expected = next(model.influence((queries, targets), aggregate=True))
    assert_close(json.loads(run("influence", "table", *asked, "--aggregate", "--json"))["scores"], expected.scores)
    new = json.loads(run("score-new", "table", *asked, "--candidates", path, "--json"))
    assert_close(new["scores"], np.sort(model.score_new((queries, targets), (queries, targets), aggregate=True)[0]))
    flip = json.loads(run("flip", "table", "--measure", "coef[1]", "--json"))
    assert flip["flipped"]
    assert flip["before"] * flip["after"] < 0
    assert run("validate", "table").startswith("good")
    run("report", "table", *asked, "--out", tmp_path / "page.html")
    assert "Query 19" in (tmp_path / "page.html").read_text()

    queries.assign(y=targets).to_csv(path, sep=";", decimal=",")
    assert "in the column 'income' on line 2" in run("influence", "table", *asked, fails=True)
    assert model.info.version in run("models")
    assert run("delete", "table", "--all-versions") == f"deleted table {model.info.version}\n"
    assert "there is no model 'table'" in run("loo", "table", fails=True)


def test_a_table_with_several_targets(client, run, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 4)), columns=["a", "b", "load", "price"])
    x, y = frame[["a", "b"]], frame[["load", "price"]]
    expected = next(client.register("several", Ridge().fit(x, y), (x, y)).influence((x[:1], y[:1])))
    frame[:1].to_csv(tmp_path / "one.csv")
    asking = "influence", "several", "--queries", tmp_path / "one.csv", "--json", "--label"
    assert_close(json.loads(run(*asking, "price, load"))["scores"], expected.scores)
    assert "--label load,price" in run(*asking, "load", fails=True)


def test_help_loads_no_heavy_library():
    program = "import sys, leaveout.cli; print({'grpc', 'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
