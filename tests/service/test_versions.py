"""Versions are immutable and addressed by content."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import leaveout
from leaveout.export.registration import prepare
from leaveout_server.storage.store import FORMAT
from oracle import assert_close
from samples import WORKED_QUERY, WORKED_ROWS, WORKED_SCORES, Constant, classification, constant_rows, mlp
from servers import metric, serving


class Doubled(Constant):
    def forward(self, x):
        return 2 * super().forward(x)


def test_any_other_content_is_a_new_version_with_its_own_scores(client):
    base = {"model": Constant(), "train": WORKED_ROWS, "loss": "mse", "l2": 0}
    changes = [
        {},
        {"model": Constant(3.0)},
        {"model": Doubled()},
        {"train": constant_rows(0, 2, 4)},
        {"loss": "poisson"},
        {"l2": 0.001},
        {"weights": [2, 1, 1]},
        {"damping": 1},
    ]
    models = [client.register("stale", **(base | change)) for change in changes]
    assert len({model.info.version for model in models}) == len(changes)
    assert len({model.scores(WORKED_QUERY).round(9).tobytes() for model in models}) == len(changes)
    assert_close(models[0].scores(WORKED_QUERY), WORKED_SCORES)


def test_the_same_content_again_rolls_back_without_a_build(tmp_path):
    train, first, second = classification(classes=3), mlp(4, 5, 3), mlp(4, 5, 3)
    with serving(tmp_path) as (server, client):
        old, new = (client.register("m", network, train, loss="cross_entropy") for network in (first, second))
        assert client.model("m").info == new.info
        assert len(list((tmp_path / "blobs").iterdir())) == 3  # the rows are shared

        assert client.register("m", first, train, loss="cross_entropy").info == old.info
        assert client.model("m").info == old.info
        assert [info.version for info in client.models()] == [new.info.version, old.info.version]
        assert metric(server, "leaveout_builds_total") == 2
        assert next(new.influence(train)).version == new.info.version


def test_deleting_frees_the_store_and_the_cache(tmp_path, cache):
    train = classification(classes=3)
    with serving(tmp_path, redis=cache.url) as (server, client):
        gone, kept = (client.register("m", mlp(4, 3), train, loss="cross_entropy") for _ in range(2))
        expected = kept.scores(train)
        assert client.delete("m", gone.info.version) == [gone.info.version]
        with pytest.raises(leaveout.NotFound):
            gone.scores(train)
        assert cache.keys(f"*{gone.info.version}*") == []
        assert_close(client.model("m").scores(train), expected)

        client.delete("m", all_versions=True)
        assert client.models() == cache.keys() == []
        assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["lock"]
        assert metric(server, "leaveout_device_memory_bytes", use="models") == 0


def test_info_describes_the_model(client):
    network, train = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(8, 3)), (torch.randint(9, (20, 2)), None)
    info = client.register("info", network, (train[0], np.arange(20) % 3), loss="cross_entropy", l2=0.1).info
    assert (info.name, info.state, info.rows, info.parameters) == ("info", "ready", 20, 63)
    assert (info.classes, info.loss, info.l2, info.index_bytes) == ([0, 1, 2], "cross_entropy", 0.1, 20 * 63 * 8)
    assert info.inputs == (leaveout.InputInfo("input", (2,), "int64", ()),)
    assert info.device == ("cuda:0" if torch.cuda.is_available() else "cpu")
    assert info in client.models()


def test_a_store_of_format_1_opens(tmp_path):
    """The folder was written by the first release, and must never be regenerated."""
    shutil.copytree(Path(__file__).parent / "stores" / "format-1", tmp_path / "store")
    with leaveout.local(store=tmp_path / "store") as client:
        model = client.model("worked")
        assert_close(model.scores(WORKED_QUERY), WORKED_SCORES)
        assert_close(model.scores(WORKED_QUERY, measure="twice"), [[4 / 3, 2 / 3, -2]])
        assert model.leave_one_out().ids.tolist() == ["zero", "one", "five"]
        assert client.model("labels").info.classes == ["no", "yes"]
        assert_close(client.model("labels").leave_one_out().loo_loss, np.log([4, 2, 2, 4, 2]), 1e-3)


def test_a_store_of_format_1_with_preparations_opens(tmp_path):
    """As above. Each model is the worked example in another form."""
    shutil.copytree(Path(__file__).parent / "stores" / "format-1-prepared", tmp_path / "store")
    queries = {
        "words": {"kind": ["a"]},
        "numbers": {"size": [None]},
        "sparse": np.array([[0, 1.0]]),
        "images": np.full((1, 5, 5), 255, np.uint8),
        "text": ["é"],
    }
    with leaveout.local(store=tmp_path / "store") as client:
        for name, query in queries.items():
            assert_close(client.model(name).scores((query, [0.0])), WORKED_SCORES)
        assert client.model("text").rows([2])["text"].tolist() == ["é"]
        assert np.isnan(client.model("numbers").rows([0, 1])["size"]).tolist() == [False, True]


@pytest.mark.parametrize("sample", ["format-1-trained", "format-2"])
def test_a_store_with_trained_models_opens_whole(tmp_path, monkeypatch, sample):
    """As above. answers.json has what the release that wrote it answered."""
    if sample == "format-1-trained":  # that release left EK-FAC uncorrected where `damping` was given
        monkeypatch.setattr("leaveout_server.curvature.damping.calibrate", lambda objective, inverse, added: inverse)
    store = shutil.copytree(Path(__file__).parent / "stores" / sample, tmp_path / "store")
    answers, blobs = json.loads((store / "answers.json").read_text()), sorted(store.glob("blobs/*"))
    with leaveout.local(store=store) as client:
        before = {info.name: info for info in client.models()}
        assert before.keys() == answers.keys()
        for name, answer in answers.items():
            scores = client.model(name).scores((np.array(answer["inputs"]), np.array(answer["targets"])))
            if name == "early":  # the server chooses its damping and temperature, and may come to choose better
                assert np.corrcoef(scores.ravel(), np.ravel(answer["scores"]))[0, 1] > 0.9
            else:
                assert_close(scores, answer["scores"], 1e-3)
            info = client.model(name).info
            for kept in ("version", "rows", "loss", "classes", "regime", "curvature", "index", "l2"):
                assert getattr(info, kept) == getattr(before[name], kept)
        assert client.model("balanced").rows(ids=[14]).rows.tolist() == [2]
    assert sorted(store.glob("blobs/*")) == blobs


def test_what_a_newer_release_wrote_is_refused_and_kept(tmp_path):
    with serving(tmp_path) as (_, client):
        registration = prepare(Constant(), WORKED_ROWS, loss="mse").with_blobs()
        registration.spec.loss.MergeFromString(b"\xf8\x07\x01")  # field 127 is 1
        with pytest.raises(leaveout.FailedPrecondition, match="upgrade the server"):
            client._upload("m", registration)
        client.register("m", Constant(), WORKED_ROWS, loss="mse")
    next(tmp_path.glob("models/m/*/record.json")).write_text(json.dumps({"format": FORMAT + 1, "registered": 1}))
    (unknown := tmp_path / "blobs" / ("0" * 64)).touch()
    with serving(tmp_path) as (_, client), pytest.raises(leaveout.FailedPrecondition, match="newer leaveout"):
        client.model("m").scores(WORKED_QUERY)
    assert unknown.exists()
