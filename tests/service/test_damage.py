"""A damaged store gives DataLoss, never other answers, and registering again repairs it."""

import errno
import itertools
import os
import shutil

import grpc
import numpy as np
import psutil
import pytest
import scipy.sparse
from sklearn.linear_model import Ridge

import leaveout
from leaveout.v1.model_service_pb2 import ModelSpec
from leaveout_server.storage import blob
from leaveout_server.storage.store import Store
from oracle import assert_close
from samples import WORKED_ROWS, Constant, regression
from servers import asked_in_json, metric, serving, wait_until

X, Y = regression(3000)
QUERIES, WEIGHTS = (X[:2], Y[:2]), 1 + np.arange(3000) % 2
SAMPLES = os.path.join(os.path.dirname(__file__), "stores")


def register(client, name="m", alpha=1.0):
    fit = Ridge(alpha).fit(X, Y, WEIGHTS)
    return client.register(name, fit, (X, Y), weights=WEIGHTS, ids=np.arange(3000) + 10)


def folder_of(store, info):
    return store / "models" / info.name / info.version


def file_of(store, info, part):
    folder = folder_of(store, info)
    if "." in part:
        return folder / part
    digests = getattr(ModelSpec.FromString((folder / "spec.pb").read_bytes()), part)
    return store / "blobs" / (digests if isinstance(digests, str) else digests[0])


def zeroed(path):
    """As a disk would do it: the size and the times stay."""
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[: -len(data) // 8].ljust(len(data), b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.read_bytes() != data


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def emptied(path):
    os.truncate(path, 0)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A store with the model "m" and another that shares no blob with it; m's info and scores."""
    store = tmp_path_factory.mktemp("sound")
    with serving(store) as (_, client):
        client.register("other", Constant(), WORKED_ROWS, loss="mse")
        model = register(client)
        return store, model.info, model.scores(QUERIES)


@pytest.mark.parametrize(
    ("part", "spoil"),
    [
        *itertools.product(["rows", "weights", "spec.pb", "info.pb"], [zeroed, cut]),
        *itertools.product(["record.json", "spec.pb"], [emptied, os.unlink]),
        ("info.pb", emptied),
        ("weights", os.unlink),
        ("row_weights", zeroed),
        ("ids", zeroed),
    ],
)
def test_damage_is_data_loss_until_the_model_is_registered_again(tmp_path, sound, part, spoil):
    source, info, expected = sound
    store = shutil.copytree(source, tmp_path / "store")
    spoil(file_of(store, info, part))
    blobs = sorted(store.glob("blobs/*"))
    with serving(store) as (_, client):
        assert "other" in [listed.name for listed in client.models()]
        assert client.model("other").scores(WORKED_ROWS).shape == (3, 3)
        for version in (None, info.version):
            with pytest.raises(leaveout.DataLoss, match="register the model again"):
                client.model("m", version).scores(QUERIES)
        assert sorted(store.glob("blobs/*")) == blobs
        assert register(client).info.version == info.version
        assert_close(client.model("m").scores(QUERIES), expected)
    assert [path.read_bytes() for path in sorted(store.glob("blobs/*"))] == [
        path.read_bytes() for path in sorted(source.glob("blobs/*"))
    ]


def test_an_index_in_redis_does_not_hide_damage(tmp_path, cache):
    with serving(tmp_path, redis=cache.url) as (_, client):
        expected = (model := register(client)).scores(QUERIES)
    cut(file_of(tmp_path, model.info, "rows"))
    with serving(tmp_path, redis=cache.url) as (server, client):
        with pytest.raises(leaveout.DataLoss):
            client.model("m").scores(QUERIES)
        assert_close(register(client).scores(QUERIES), expected)
        assert metric(server, "leaveout_builds_total") == 0


def test_a_damaged_tokenizer(tmp_path):
    store = shutil.copytree(f"{SAMPLES}/format-1-prepared", tmp_path / "store")
    spec = ModelSpec.FromString(next(store.glob("models/text/*/spec.pb")).read_bytes())
    zeroed(store / "blobs" / spec.preparation.text.tokenizer)
    assert Store(store).missing([*spec.rows, spec.preparation.text.tokenizer]) == [spec.preparation.text.tokenizer]
    with serving(store) as (_, client), pytest.raises(leaveout.DataLoss):
        client.model("text").scores((["é"], [0.0]))


def test_any_changed_byte_of_an_info_is_noticed(tmp_path, sound):
    source, info, _ = sound
    store = Store(root := shutil.copytree(source, tmp_path / "store"))
    (key,), path = store.versions("m"), file_of(root, info, "info.pb")
    data, expected = path.read_bytes(), store.ready_info(key)
    for at in range(5, len(data)):  # the checksum's own tag is harmless
        for spoilt in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(spoilt)
            with pytest.raises(leaveout.DataLoss):
                store.ready_info(key)
    path.write_bytes(data)
    assert store.ready_info(key) == expected


@pytest.mark.parametrize("spoil", [zeroed, cut, os.unlink])
def test_a_shared_blob_is_damaged_under_loaded_versions_and_one_registration_repairs_all(tmp_path, cache, spoil):
    with serving(tmp_path, redis=cache.url) as (_, client), serving(tmp_path, redis=cache.url) as (_, replica):
        first = register(client)
        second = replica.model("twin", register(client, "twin", 50.0).info.version)
        expected = [(model.scores(QUERIES), model.leave_one_out([2999]).loo_loss) for model in (first, second)]
        spoil(file_of(tmp_path, first.info, "rows"))
        for model, (scores, _) in zip((first, second), expected, strict=True):
            assert_close(model.scores(QUERIES), scores)  # these read nothing from the store
            for reading in (model.rows, model.leave_one_out):
                with pytest.raises(leaveout.DataLoss):
                    reading([2999])
        register(client)
        for model, (_, loss) in zip((first, second), expected, strict=True):
            assert_close(model.leave_one_out([2999]).loo_loss, loss)


def test_a_blob_is_hashed_once_and_not_for_each_call(tmp_path):
    with serving(tmp_path) as (_, client):
        before = blob._verified_checksums.cache_info().misses
        model = register(client)
        model.scores(QUERIES), model.rows([5]), model.leave_one_out([7])
        assert blob._verified_checksums.cache_info().misses - before == len(list(tmp_path.glob("blobs/*"))) == 4


@pytest.mark.parametrize("part", ["record.json", "spec.pb"])
def test_a_deletion_takes_no_blob_of_a_damaged_version(tmp_path, sound, part):
    source, info, _ = sound
    store = shutil.copytree(source, tmp_path / "store")
    own = {file_of(store, info, blobs) for blobs in ("rows", "weights", "row_weights", "ids")}
    emptied(file_of(store, info, part))
    with serving(store) as (_, client):
        client.delete("other", all_versions=True)
        left = set(store.glob("blobs/*"))
        assert left == own if part == "record.json" else left > own
        assert client.delete("m", all_versions=True) == [info.version]
        assert not list(store.glob("blobs/*"))


@pytest.mark.parametrize("part", ["record.json", "info.pb"])
def test_a_name_never_falls_back_to_an_older_version(tmp_path, part):
    with serving(tmp_path, keep_versions=2) as (_, client):
        old, new = (register(client, alpha=alpha).info for alpha in (1.0, 2.0))
        emptied(file_of(tmp_path, new, part))
        with pytest.raises(leaveout.DataLoss, match=new.version):
            client.model("m")
        assert client.model("m", old.version).info == old
        newest = register(client, alpha=3.0).info
        assert client.model("m").info == newest
        assert folder_of(tmp_path, old).exists() and folder_of(tmp_path, new).exists()


@pytest.mark.parametrize("sparse", [False, True])
def test_no_blob_is_mapped_or_left_open(tmp_path, sparse):
    """So nothing that another machine does to the file can raise SIGBUS."""
    x = scipy.sparse.csr_array(X) if sparse else X
    with serving(tmp_path) as (_, client):
        client.register("m", Ridge(tol=1e-12).fit(x, Y), (x, Y)).rows([0, 2999])
        own = psutil.Process()
        assert not [file.path for file in (*own.memory_maps(), *own.open_files()) if f"{tmp_path}/blobs" in file.path]


def test_a_call_whose_version_is_deleted_under_it_may_be_tried_again(tmp_path, monkeypatch):
    with serving(tmp_path) as (server, client):
        register(client)
        other_replica = Store(tmp_path)

        def stale(*_):
            other_replica.delete(other_replica.versions("m"))
            raise OSError(errno.ESTALE, "Stale file handle")

        monkeypatch.setattr(blob, "open", stale, raising=False)
        with pytest.raises(grpc.RpcError, match="deleted while") as caught:
            asked_in_json(server.address, "GetRows", {"model": {"name": "m"}, "rows": {"rows": [1]}})
        assert caught.value.code() is grpc.StatusCode.ABORTED
        assert client.models() == []


def test_upkeep_does_not_hash_an_unfinished_versions_damaged_blob_again_and_again(tmp_path, monkeypatch):
    with serving(tmp_path) as (_, client):
        client.register("m", Constant(), WORKED_ROWS, loss="mse")
    next(tmp_path.glob("models/m/*/info.pb")).unlink()
    for path in tmp_path.glob("blobs/*"):
        path.write_bytes(b"damaged")
    rounds, before = [], blob._verified_checksums.cache_info().misses
    monkeypatch.setattr("leaveout_server.runtime.upkeep.PERIOD_SECONDS", 0.02)
    monkeypatch.setattr(Store, "deleted", lambda _: rounds.append(1) or [])
    with serving(tmp_path):
        wait_until(lambda: len(rounds) > 10)
    assert blob._verified_checksums.cache_info().misses - before == 1
