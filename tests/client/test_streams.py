"""Datasets and loaders are read whole, in their own order, and in bounded memory."""

import itertools
import tracemalloc
from contextlib import suppress

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.utils import data

from leaveout import Images, InvalidArgument, Unavailable
from leaveout.data.readers import reader_for
from leaveout.export.registration import prepare
from leaveout.transport import requests
from leaveout.v1.preparation_pb2 import Preparation, TextPreparation
from oracle import assert_close
from samples import mlp
from texts import classifier, sentences, tokenizer

X, Y = torch.randn(301, 4, generator=torch.Generator().manual_seed(0)), torch.arange(301) % 3
OPTIONS = {"loss": "cross_entropy", "damping": 0.1}


class Pairs(data.Dataset):
    def __init__(self, change=lambda x, row: x):
        self.change = change

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return self.change(X[row], row), int(Y[row])


class Endless(data.IterableDataset):
    def __iter__(self):
        return zip(X.numpy(), Y.numpy(), strict=True)


SOURCES = {
    "dataset": Pairs,
    "tensors": lambda: data.TensorDataset(X, Y),
    "shuffled": lambda: data.DataLoader(Pairs(), 64, shuffle=True, drop_last=True),
    "own collation": lambda: data.DataLoader(
        Pairs(), 7, shuffle=True, collate_fn=lambda rows: data.default_collate(rows)
    ),
    "whole sampler": lambda: data.DataLoader(Pairs(), sampler=data.SubsetRandomSampler(range(301))),
    "iterable": lambda: data.DataLoader(Endless(), 16),
    "list": lambda: list(zip(X, Y, strict=True)),
    "generator": lambda: iter(Endless()),
    "hugging face": lambda: datasets.Dataset.from_dict({"x": X, "label": Y}).with_format("torch"),
    "hugging face, streamed": lambda: (
        datasets.Dataset.from_dict({"x": X, "label": Y}).to_iterable_dataset().with_format("torch")
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_version_that_arrays_do(client, source):
    network = mlp(4, 5, 3)
    expected = client.register("arrays", network, (X, Y), **OPTIONS)
    model = client.register("streamed", network, SOURCES[source](), **OPTIONS)
    assert model.info.version == expected.info.version
    assert_close(model.scores(SOURCES[source]()), expected.scores((X, Y)))


def test_token_lists_are_padded_across_chunks(client):
    module, texts = classifier(), ["ok"] * 40 + sentences(100)
    labels = np.arange(140) % 2
    dataset = datasets.Dataset.from_dict({"text": texts, "label": labels}).map(lambda row: tokenizer()(row["text"]))
    rows = dict(tokenizer()(texts, padding=True, return_tensors="np")), labels
    expected = client.register("padded", module, rows, **OPTIONS).scores(rows)
    loader = data.DataLoader(
        dataset.remove_columns("text"), 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer())
    )
    for source in (dataset, dataset.remove_columns("attention_mask"), loader):
        assert_close(client.register("lists", module, source, **OPTIONS).scores(source), expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Pairs(lambda x, _: x.flip(0) if torch.rand(()) < 0.2 else x), "differ when they are read twice.*augmentation"),
        (data.DataLoader(Pairs(), 8, collate_fn=lambda rows: (torch.rand(len(rows), 4), Y[: len(rows)])), "read twice"),
        (data.DataLoader(Pairs(), sampler=data.SubsetRandomSampler(range(200))), "pass Subset"),
        (data.DataLoader(Pairs(), sampler=data.WeightedRandomSampler(torch.ones(301), 301)), "`weights`"),
        (data.DataLoader(Pairs(), sampler=data.DistributedSampler(Pairs(), 2, 0)), "each row once"),
        (data.DataLoader(Pairs(), batch_sampler=[[0, 1], [2]]), "each row once"),
        (Pairs(lambda x, row: x[:3] if row >= 32 else x), "from training row 32 on"),
        (Pairs(lambda x, row: x * torch.nan if row == 290 else x), "training row 290 has nan"),
        (iter(data.DataLoader(Pairs())), "pass the loader itself"),
        (data.TensorDataset(X, Y, Y), "not 3 things"),
        (data.TensorDataset(X[:0], Y[:0]), "no rows"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"x": [1]})), "has the splits train"),
    ],
)
def test_a_source_that_cannot_be_trusted_is_refused(client, source, message):
    with pytest.raises(InvalidArgument, match=message):
        client.register("bad", mlp(4, 5, 3), source, **OPTIONS)


def test_memory_does_not_grow_with_the_rows():
    class Wide(data.Dataset):
        def __init__(self, count):
            self.count = count

        def __len__(self):
            return self.count

        def __getitem__(self, row):
            return np.full(2**14, row, np.float32), row % 3

    def peak(count):
        tracemalloc.start()
        prepare(network, Wide(count), **OPTIONS).with_blobs()
        return (tracemalloc.get_traced_memory()[1], tracemalloc.stop())[0]

    network = mlp(2**14, 3)
    prepare(network, Wide(3), **OPTIONS)  # the first export imports a great deal
    assert peak(4000) < peak(400) + 2**23  # the rows take 250 MiB


def lost_midway(model, monkeypatch, after):
    """The first attempt sends `after` messages, and then finds the server gone."""
    exchange, attempts = model._connection.exchange, []

    def failing(method, messages, timeout):
        attempts.append(method)
        if len(attempts) > 1:
            return exchange(method, messages, timeout)
        with suppress(OSError):  # an error on gRPC's thread comes too late for an attempt that has failed
            list(itertools.islice(messages, after))
        raise Unavailable("gone")

    monkeypatch.setattr(model._connection, "exchange", failing)
    monkeypatch.setattr(requests, "MOST_QUERIES", 16)
    return attempts


@pytest.mark.parametrize("after", [0, 5, 100])
def test_an_aggregate_of_a_generator_survives_a_lost_server(client, monkeypatch, after):
    model = client.register("arrays", mlp(4, 5, 3), (X, Y), **OPTIONS)
    expected, attempts = model.scores((X, Y)).mean(0, keepdims=True), lost_midway(model, monkeypatch, after)
    assert_close(model.scores(iter(Endless()), aggregate=True), expected)
    assert len(attempts) == 2


def test_a_generator_that_fails_is_not_taken_to_have_ended(client, monkeypatch):
    def queries():
        yield from itertools.islice(Endless(), 100)
        raise OSError("the disk failed")

    model = client.register("arrays", mlp(4, 5, 3), (X, Y), **OPTIONS)
    lost_midway(model, monkeypatch, 100)
    with pytest.raises(OSError, match="the disk failed"):
        model.scores(queries(), aggregate=True)


@pytest.mark.parametrize("count", [3, 100])
def test_rows_that_can_be_read_only_once_are_read_once_or_refused(client, count):
    class Once(data.IterableDataset):
        rows = itertools.islice(Endless(), count)

        def __iter__(self):
            return self.rows

    model = client.register("arrays", mlp(4, 5, 3), (X, Y), **OPTIONS)
    with pytest.raises(InvalidArgument, match="only once"):
        model.scores(Once())
    given = (X[:3], Y[:3]), itertools.islice(Endless(), 3)
    first, second = (model.report(queries, suspects=0, validate=False).html for queries in given)
    assert first == second


def test_a_datasets_class_numbers_are_matched_by_name(client):
    def dataset(names, labels):
        given = datasets.Dataset.from_dict({"input": X[: len(labels)], "label": labels})
        return given.cast_column("label", datasets.ClassLabel(names=names)).with_format("torch")

    model = client.register("named", mlp(4, 5, 3), (X, Y), classes=["ant", "bee", "cat"], **OPTIONS)
    expected = model.scores((X[:2], ["cat", "bee"]))
    for names, labels in ((["Bee", "cat"], [1, 0]), (["cat", "dog", "bee"], [0, 2]), (["x", "y", "z"], [2, 1])):
        assert_close(model.scores(dataset(names, labels)), expected)
    with pytest.raises(InvalidArgument, match="query 1 has the unknown label 'dog'"):
        model.scores(dataset(["cat", "dog"], [0, 1]))


def test_an_image_folders_transforms_are_not_passed_over(client, tmp_path):
    class Folder(data.Dataset):
        def __init__(self, transform, target_transform=None):
            self.transform, self.target_transform, self.class_to_idx = transform, target_transform, {"a": 0, "b": 1}
            self.samples = [(tmp_path / f"{row}.png", row % 2) for row in range(10)]

        def __getitem__(self, row):
            return self.transform(pixels[row][None] / 255), None

    pixels = torch.randint(256, (10, 4, 4), dtype=torch.uint8)
    for row, picture in enumerate(pixels.numpy()):
        Image.fromarray(picture).save(tmp_path / f"{row}.png")
    network, images = torch.nn.Sequential(torch.nn.Flatten(), mlp(16, 2)), Images(4, channels=1, mean=0.5)
    model = client.register("folder", network, Folder(lambda x: x - 0.5, lambda y: 1 - y), images=images, **OPTIONS)
    assert model.rows([0, 1]).targets.tolist() == [1, 0]
    assert_close(model.scores(Folder(torch.rand_like)), model.scores((pixels, torch.arange(10) % 2)))
    with pytest.raises(InvalidArgument, match="transform gives other inputs"):
        model.scores(Folder(lambda x: x))


def test_token_lists_are_padded_on_the_tokenizers_side():
    reader = reader_for(Preparation(text=TextPreparation(pad_left=True)))
    for labels, expected in (([[7], [8, 9]], [[-100, 7], [8, 9]]), ([[7, 8], [9]], [[7, 8], [9, -100]])):
        (piece,) = requests.pieces({"input_ids": [[4], [5, 6]], "labels": labels}, reader)
        assert {name: x.tolist() for name, x in piece.rows.inputs.items()} == {
            "input_ids": [[0, 4], [5, 6]],
            "attention_mask": [[0, 1], [1, 1]],
        }
        assert piece.rows.targets.tolist() == expected
