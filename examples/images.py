"""Which images drove this prediction? ResNet-18, fine-tuned on a few hundred Fashion-MNIST pictures.

python examples/images.py FOLDER/fashion.npz
"""

import sys

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import leaveout

NAMES = np.array(["T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"])
SIZE, MEAN, STD = 64, 0.286, 0.353
with np.load(sys.argv[1]) as file:
    x, y, x_test, y_test = file["x"][:600], file["y"][:600], file["query_x"][:200], file["query_y"][:200]


def as_floats(pictures: np.ndarray) -> torch.Tensor:
    resized = [Image.fromarray(picture).resize((SIZE, SIZE), Image.Resampling.BILINEAR) for picture in pictures]
    return ((torch.from_numpy(np.stack(resized)) / 255 - MEAN) / STD)[:, None].expand(-1, 3, -1, -1)


torch.manual_seed(0)
network = AutoModelForImageClassification.from_pretrained(
    "microsoft/resnet-18", id2label=dict(enumerate(NAMES.tolist())), ignore_mismatched_sizes=True
).eval()
optimiser = torch.optim.AdamW(network.parameters(), 1e-4)
for rows in torch.cat([torch.randperm(len(x)) for _ in range(2)]).split(20):
    optimiser.zero_grad()
    network(as_floats(x[rows]), labels=torch.from_numpy(y[rows]).long()).loss.backward()
    optimiser.step()
with torch.no_grad():
    guesses = network(as_floats(x_test)).logits.argmax(1).numpy()
wrong = np.flatnonzero(guesses != y_test)[:2]

with leaveout.local() as client:
    images = leaveout.Images(SIZE, mean=MEAN, std=STD)  # the same steps as as_floats
    model = client.register("clothes", network, (x, NAMES[y]), loss="cross_entropy", images=images)
    queries = x_test[wrong], NAMES[y_test[wrong]]
    for row, top in zip(wrong, model.influence(queries, top_k=5, select="negative", with_rows=True), strict=True):
        print(f"Test image {row} is taken for a {NAMES[guesses[row]]}.", top, "", sep="\n")
    model.report(queries, suspects=10, validate=False).save("clothes.html")
print("The images are in clothes.html.")
