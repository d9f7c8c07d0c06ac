"""Files and uint8 pixels give the scores of the floats that they stand for."""

import base64
import io
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from torch import nn

import leaveout
from leaveout import InvalidArgument
from leaveout.transport import requests
from oracle import assert_close
from servers import scores_by_stubs

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
IMAGES = leaveout.Images(8, resize=10, mean=MEAN, std=STD)
OPTIONS = {"loss": "cross_entropy", "curvature": "exact", "damping": 0.1}


def network():
    return nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(18, 2))


def by_hand(picture):
    """For pictures of 20 by 30 or 30 by 20."""
    wide = picture.width > picture.height
    small = np.asarray(picture.convert("RGB").resize((15, 10) if wide else (10, 15), Image.Resampling.BILINEAR))
    cropped = small[1:9, 4:12] if wide else small[4:12, 1:9]
    return ((cropped / 255 - MEAN) / STD).transpose(2, 0, 1).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("pets"), np.random.default_rng(0)
    for number in range(80):
        path = root / ("cat", "dog")[number // 40] / f"{number:02}.{('png', 'JPG', 'bmp')[number % 3]}"
        path.parent.mkdir(exist_ok=True)
        picture = Image.fromarray(random.integers(256, size=(20, 30, 3) if number % 2 else (30, 20, 3), dtype=np.uint8))
        picture.convert("L" if number % 5 == 0 else "RGB").save(path)
    (root / "cat" / "._00.png").write_bytes(b"a resource fork")
    (root / "README.txt").write_text("not a picture")
    paths = sorted(root.glob("*/[0-9]*"))
    return root, paths, np.stack([by_hand(Image.open(path)) for path in paths]), np.arange(80) // 40


def test_a_folder_scores_as_its_floats_do(client, folder):
    (root, paths, floats, labels), module = folder, network()
    expected = client.register("floats", module, (floats, labels), **OPTIONS).scores((floats, labels))
    model, names = client.register("pets", module, root, images=IMAGES, **OPTIONS), [path.parent.name for path in paths]
    assert model.info.classes == ["cat", "dog"]
    pictures = [Image.open(path) for path in paths]
    for queries in (
        root,
        (floats, names),
        (list(map(str, paths)), names),
        (pictures, names),
        datasets.Dataset.from_dict({"image": list(map(str, paths)), "label": names}).cast_column(
            "image", datasets.Image()
        ),
    ):
        assert_close(model.scores(queries), expected, 1e-5)
    raw = {"image": {"files": [base64.b64encode(paths[1].read_bytes()).decode()]}}
    assert_close(scores_by_stubs(client, "pets", {"raw": raw, "targets": {"strings": ["cat"]}}), expected[1:2], 1e-5)

    for lone in (pictures[1], np.asarray(pictures[1])):
        assert_close(model.scores((lone, "cat")), expected[1:2], 1e-5)
    with pytest.raises(InvalidArgument, match="one picture or three grey ones"):
        model.scores(np.asarray(pictures[1]).transpose(2, 0, 1))

    top = next(model.influence(paths[0], with_rows=True))
    assert top.ids.tolist() == [str(paths[row]) for row in top.rows]
    thumbnail = np.asarray(Image.open(io.BytesIO(top.data["image"][0])))
    assert_close((thumbnail / 255 - MEAN) / STD, floats[top.rows[0]].transpose(1, 2, 0), 1e-5)


class ImageFolder(torch.utils.data.Dataset):
    """With the attributes of torchvision's."""

    def __init__(self, paths, labels):
        self.samples, self.class_to_idx = list(zip(map(str, paths), labels.tolist(), strict=True)), {"cat": 0, "dog": 1}

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        return torch.from_numpy(by_hand(Image.open(self.samples[row][0]))), self.samples[row][1]


@pytest.mark.parametrize("images", [None, IMAGES], ids=["its own transform", "declared"])
def test_an_image_folder_keeps_its_paths_as_ids(client, folder, images):
    _, paths, floats, labels = folder
    module, dataset = network(), ImageFolder(paths, labels)
    model = client.register("dataset", module, dataset, images=images, **OPTIONS)
    assert model.leave_one_out().ids.tolist() == list(map(str, paths))
    assert_close(
        model.scores(dataset),
        client.register("floats", module, (floats, labels), **OPTIONS).scores((floats, labels)),
        1e-5,
    )


def test_pixels_are_stored_as_bytes_and_thousands_are_aggregated(tmp_path, monkeypatch):
    pixels, labels = torch.randint(256, (3000, 3, 8, 8), dtype=torch.uint8), torch.arange(3000) % 2
    floats = (pixels / 255 - 0.5) / 0.25
    with leaveout.local(store=tmp_path) as client:
        model = client.register(
            "m", network(), (pixels, labels), images=leaveout.Images(8, mean=0.5, std=0.25), **OPTIONS
        )
        assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1.2 * pixels.numel()
        expected = model.scores((floats, labels), rows=range(50))
        monkeypatch.setattr(requests, "_PIECE_BYTES", 2**13)
        assert_close(
            model.scores((pixels, labels), rows=range(50), aggregate=True), expected.mean(0, keepdims=True), 1e-5
        )
        assert_close(model.scores((floats[:100], labels[:100]), rows=range(50)), expected[:100], 1e-5)
        labels[2990] = 7
        with pytest.raises(InvalidArgument, match="query 2990: a label is outside"):
            model.scores((pixels, labels), aggregate=True)
        with pytest.raises(InvalidArgument, match="query 299 has a broken image"):
            model.scores(
                [*map(Image.fromarray, pixels[:299].permute(0, 2, 3, 1).numpy()), tmp_path / "none.png"], aggregate=True
            )


@pytest.mark.parametrize(
    "processor",
    [
        lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 8}, crop_pct=0.8),
        lambda: hf.ViTImageProcessor(size={"height": 8, "width": 8}),
        lambda: hf.CLIPImageProcessor(size={"shortest_edge": 9}, crop_size={"height": 8, "width": 8}),
    ],
    ids=["convnext", "vit", "clip"],
)
def test_an_image_processor(client, folder, processor):
    _, paths, _, labels = folder
    model = client.register("processed", network(), (paths, labels), images=processor(), **OPTIONS)
    floats = processor()([Image.open(path).convert("RGB") for path in paths[:6]], return_tensors="np")["pixel_values"]
    assert_close(model.scores((paths[:6], labels[:6])), model.scores((floats, labels[:6])), 1e-5)


def test_a_processor_that_does_more_is_refused(client, folder):
    class Mirroring(SimpleNamespace):
        def __call__(self, pictures):
            return {
                "pixel_values": hf.ViTImageProcessor(size=self.size)(pictures, return_tensors="np")["pixel_values"][
                    ..., ::-1
                ]
            }

    processor = Mirroring(**hf.ViTImageProcessor(size={"height": 8, "width": 8}).to_dict())
    with pytest.raises(InvalidArgument, match="Mirroring does more than resize"):
        client.register("bad", network(), folder[0], images=processor, **OPTIONS)


def test_a_broken_image_is_named(client, folder, tmp_path):
    _, paths, _, labels = folder
    (cut := tmp_path / "cut.png").write_bytes(paths[3].read_bytes()[:200])
    Image.new("I;16", (20, 20)).save(deep := tmp_path / "deep.png")
    for path, cause in ((cut, "truncated"), (deep, "more than 8 bits"), (tmp_path / "none.png", "No such file")):
        with pytest.raises(InvalidArgument, match=f"training row 70 has a broken image .*{path.name}.*{cause}"):
            client.register("bad", network(), ([*paths[:70], path], labels[:71]), images=IMAGES, **OPTIONS)


def test_the_server_never_opens_a_path_that_a_caller_sends(client, folder):
    client.register("pets", network(), folder[0], images=IMAGES, **OPTIONS)
    with pytest.raises(Exception, match="query 0 has a broken image: it is str"):
        scores_by_stubs(client, "pets", {"raw": {"image": {"strings": [str(folder[1][0])]}}})
