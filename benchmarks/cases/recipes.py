"""Small networks on real data, each with the recipe that trains it again.

The default settings' constants come from the TUNING recipes, and the SHAPING ones informed their form. The UNSEEN ones
were written once the defaults were final. `suspects` was chosen on all of those, so it has UNSEEN_BY_SUSPECTS.
Tune nothing on either of the last two.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

from cases.case import Case, Rows, cached, losses

QUERIES = 200
sgd = partial(torch.optim.SGD, momentum=0.9, fused=True)
adam = partial(torch.optim.Adam, fused=True)


@dataclass(frozen=True)
class Recipe:
    name: str
    train: Rows
    test: Rows
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    epochs: int
    l2: float
    batch: int = 64
    loss: str = "cross_entropy"

    @property
    def queries(self) -> Rows:
        return self.test[0][:QUERIES], self.test[1][:QUERIES]

    def fit(self, seed: int = 0, keep: np.ndarray | None = None) -> nn.Module:
        """Train a fresh model on every row, or on those in the boolean mask `keep`."""
        x, y = self.train if keep is None else (part[keep] for part in self.train)
        torch.manual_seed(seed)
        model = self.model()
        # Removing rows holds n and l2, so the penalty grows against the mean loss of the rows that remain.
        optimizer = self.optimizer(model.parameters(), weight_decay=self.l2 * len(self.train[0]) / len(x))
        batches = round(len(x) / self.batch)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.epochs)
        for _ in range(self.epochs):
            for rows in torch.randperm(len(x)).tensor_split(batches):
                optimizer.zero_grad()
                losses(self.loss, model(x[rows]), y[rows]).mean().backward()
                optimizer.step()
            schedule.step()
        return model.eval()

    def with_flipped_labels(self, seed: int) -> tuple["Recipe", np.ndarray]:
        """A tenth of the rows get another class at random. Also returns which rows."""
        (x, y), random = self.train, np.random.default_rng(seed)
        classes, flipped = int(y.max()) + 1, random.permutation(len(y)) < len(y) // 10
        labels = (y + torch.from_numpy(flipped * random.integers(1, classes, len(y)))) % classes
        return replace(self, name=f"{self.name}-flipped-{seed}", train=(x, labels)), flipped

    def trained(self) -> Case:
        model = self.model()
        model.load_state_dict(cached(f"{self.name}-weights", lambda: self.fit().state_dict()))
        return Case(self.name, model.eval(), self.loss, self.l2, self.train, self.queries)


class MeanOfTokens(nn.Module):
    """Embeds token ids, averages over those that are not padding (0), and applies a head."""

    def __init__(self, vocabulary: int, width: int, head: nn.Module) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.head = head

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != 0).unsqueeze(-1)
        return self.head((self.embedding(tokens) * mask).sum(1) / mask.sum(1))


def dense(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def split(x: Tensor, y: Tensor, rows: int) -> tuple[Rows, Rows]:
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(x)))
    train, test = order[:rows], order[rows:].roll(QUERIES)
    return (x[train], y[train]), (x[test], y[test])


def fashion(data: Path, start: int, rows: int, shape: tuple[int, ...], pool: int = 1) -> tuple[Rows, Rows]:
    def take(x: np.ndarray, y: np.ndarray, part: slice | np.ndarray) -> Rows:
        images = F.avg_pool2d(torch.from_numpy(x[part]).float()[:, None] / 255, pool)
        return ((images - 0.286) / 0.353).reshape(-1, *shape), torch.from_numpy(y[part]).long()

    with np.load(data / "fashion.npz") as file:
        train = take(file["x"], file["y"], slice(start, start + rows))
        return train, take(file["query_x"], file["query_y"], np.roll(np.arange(2000), -(start // 10)))


def table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def loans(data: Path, target: str) -> Rows:
    """The complete rows. A column is one-hot if it is text, else its standardised logarithm."""
    rows = [row for row in table(data / "credit.csv") if all(row.values())]
    columns = {}
    for name in rows[0]:
        values = np.array([row[name] for row in rows])
        if name in ("Status", "Home", "Marital", "Records", "Job"):
            columns[name] = torch.from_numpy(values[:, None] == np.unique(values)).float()
        else:
            logs = torch.from_numpy(values.astype(np.float32)).log1p()[:, None]
            columns[name] = (logs - logs.mean()) / logs.std()
    y = columns.pop(target)
    return torch.cat(list(columns.values()), 1), y.argmax(1) if y.shape[1] > 1 else y


def token_ids(texts: list[str], vocabulary: int, length: int) -> Tensor:
    """Ids of the commonest words, with 0 for padding and 1 for any other word."""
    words = [re.findall(r"[a-z']+", text.lower())[:length] for text in texts]
    common = Counter(word for row in words for word in row).most_common(vocabulary - 2)
    ids = {word: i + 2 for i, (word, _) in enumerate(common)}
    return torch.tensor([[ids.get(word, 1) for word in row] + [0] * (length - len(row)) for row in words])


def reviews(data: Path, vocabulary: int, length: int) -> Rows:
    rows = table(data / "food_reviews_train.csv")
    labels = torch.tensor([row["score"] == "great" for row in rows]).long()
    return token_ids([row["review"] for row in rows], vocabulary, length), labels


def fashion_mlp(data: Path) -> Recipe:
    model = partial(dense, 784, 128, 64, 10)
    return Recipe("fashion_mlp", *fashion(data, 0, 5000, (784,)), model, partial(sgd, lr=0.03), epochs=20, l2=1e-3)


def fashion_cnn(data: Path) -> Recipe:
    def model() -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 8, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10)),
        )

    rows = fashion(data, 5000, 2000, (1, 28, 28))
    return Recipe("fashion_cnn", *rows, model, partial(sgd, lr=0.05), epochs=20, l2=1e-3)


def text(data: Path) -> Recipe:
    def model() -> nn.Module:
        return MeanOfTokens(1000, 32, dense(32, 32, 2))

    return Recipe("text", *split(*reviews(data, 1000, 64), 3000), model, partial(adam, lr=5e-3), epochs=10, l2=1e-4)


def memorised(data: Path) -> Recipe:
    """Trained to almost no loss, without a penalty."""
    rows = fashion(data, 8000, 1000, (196,), pool=2)
    model = partial(dense, 196, 96, 10)
    return Recipe("memorised", *rows, model, partial(adam, lr=1e-2), epochs=150, l2=0.0, batch=100)


def deep(data: Path) -> Recipe:
    rows = fashion(data, 10000, 3000, (196,), pool=2)
    model = partial(dense, 196, 64, 48, 32, 10, activation=nn.GELU)
    return Recipe("deep", *rows, model, partial(sgd, lr=0.1), epochs=25, l2=5e-4, batch=100)


def pooled(data: Path) -> Recipe:
    def model() -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 12, 3), nn.ReLU(), nn.AvgPool2d(2)),
            *(nn.Conv2d(12, 24, 3), nn.ReLU(), nn.Flatten(), nn.Linear(384, 10)),
        )

    rows = fashion(data, 14000, 1000, (1, 14, 14), pool=2)
    return Recipe("pooled", *rows, model, partial(adam, lr=1e-2), epochs=20, l2=1e-4, batch=50)


def dialogue(data: Path) -> Recipe:
    """Whether twelve words of a novel are spoken or narrated."""

    def model() -> nn.Module:
        return MeanOfTokens(600, 12, nn.Sequential(nn.Tanh(), nn.Linear(12, 2)))

    spans, spoken = [], []
    for paragraph in (data / "pride_and_prejudice.txt").read_text(encoding="utf-8").split("\n\n"):
        for i, passage in enumerate(paragraph.split('"')):
            words = passage.split()
            for start in range(0, len(words) - 11, 12):
                spans.append(" ".join(words[start : start + 12]))
                spoken.append(i % 2)
    rows = split(token_ids(spans, 600, 12), torch.tensor(spoken), 1500)
    return Recipe("dialogue", *rows, model, partial(sgd, lr=0.3), epochs=15, l2=3e-4, batch=50)


def letters(data: Path) -> Recipe:
    """The next letter of a novel: many classes and little confidence, as in a language model."""

    def model() -> nn.Module:
        return nn.Sequential(nn.Embedding(27, 8), nn.Flatten(), dense(32, 64, 27))

    words = re.findall("[a-z]+", (data / "pride_and_prejudice.txt").read_text(encoding="utf-8").lower())
    windows = torch.tensor([ord(c) % 32 for c in " ".join(words)]).unfold(0, 5, 5)
    rows = split(windows[:, :4], windows[:, 4], 2000)
    return Recipe("letters", *rows, model, partial(adam, lr=1e-2), epochs=12, l2=1e-3, batch=100)


def narrow(data: Path) -> Recipe:
    """Clothes, shoes or bag: many more rows than parameters, and few mistakes."""
    kind = torch.tensor([0, 0, 0, 0, 0, 1, 0, 1, 2, 1])
    train, queries = ((x, kind[y]) for x, y in fashion(data, 15000, 5000, (49,), pool=4))
    model = partial(dense, 49, 8, 3)
    return Recipe("narrow", train, queries, model, partial(adam, lr=2e-2), epochs=20, l2=1e-4, batch=250)


def credit(data: Path) -> Recipe:
    """Many more rows than parameters, and noisy labels."""
    x, y = loans(data, "Status")
    model = partial(dense, x.shape[1], 12, 2, activation=nn.Tanh)
    return Recipe("credit", *split(x, y, 3000), model, partial(sgd, lr=0.1), epochs=20, l2=1e-3, batch=100)


def price(data: Path) -> Recipe:
    x, y = loans(data, "Price")
    model = partial(dense, x.shape[1], 48, 24, 1)
    return Recipe("price", *split(x, y, 1500), model, partial(adam, lr=5e-3), epochs=25, l2=1e-3, loss="mse")


def shallow(data: Path) -> Recipe:
    model = partial(dense, 784, 48, 10, activation=nn.SiLU)
    return Recipe("shallow", *fashion(data, 12000, 2000, (784,)), model, partial(adam, lr=3e-3), epochs=15, l2=3e-4)


def maxpool(data: Path) -> Recipe:
    def model() -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), dense(144, 64, 10)),
        )

    rows = fashion(data, 17000, 1500, (1, 14, 14), pool=2)
    return Recipe("maxpool", *rows, model, partial(sgd, lr=0.05), epochs=15, l2=5e-4)


def lending(data: Path) -> Recipe:
    x, y = loans(data, "Records")
    model = partial(dense, x.shape[1], 128, 64, 2)
    return Recipe("lending", *split(x, y, 2500), model, partial(adam, lr=2e-3), epochs=15, l2=1e-3, batch=100)


def garments(data: Path) -> Recipe:
    def model() -> nn.Module:
        return nn.Sequential(nn.Conv2d(1, 12, 5, stride=3), nn.GELU(), nn.Flatten(), dense(768, 40, 10))

    rows = fashion(data, 6000, 3000, (1, 28, 28))
    return Recipe("garments", *rows, model, partial(adam, lr=3e-3), epochs=12, l2=2e-4)


def digits(data: Path) -> Recipe:
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    model = partial(dense, 64, 96, 48, 10)
    return Recipe("digits", *split(x.float() / 16, y, 1200), model, partial(adam, lr=5e-3), epochs=40, l2=1e-4)


def wordbag(data: Path) -> Recipe:
    """Reviews, by which of the commonest words each has."""
    ids, y = reviews(data, 500, 128)
    x, model = torch.zeros(len(y), 500).scatter_(1, ids, 1.0), partial(dense, 500, 24, 2)
    return Recipe("wordbag", *split(x, y, 2500), model, partial(sgd, lr=0.03), epochs=10, l2=1e-3)


def jobs(data: Path) -> Recipe:
    """A borrower's kind of job, of four."""
    x, y = loans(data, "Job")
    model = partial(dense, x.shape[1], 64, 4)
    return Recipe("jobs", *split(x, y, 3000), model, partial(adam, lr=5e-3), epochs=20, l2=3e-4, batch=100)


SHAPING, UNSEEN = ("fashion_mlp", "fashion_cnn", "text"), ("shallow", "maxpool", "lending")
TUNING = ("memorised", "deep", "pooled", "dialogue", "letters", "narrow", "credit", "price")
UNSEEN_BY_SUSPECTS = ("garments", "digits", "wordbag", "jobs")
RECIPES = {name: globals()[name] for name in SHAPING + UNSEEN + TUNING + UNSEEN_BY_SUSPECTS}
