"""The pretrained models of the large-model benchmark. The peers' environment imports this file too."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import tasks

TOKENS, PIXELS, QUERIES = 32, 64, 8
Rows = tuple[dict[str, Tensor], Tensor]


@dataclass(frozen=True)
class Task:
    model: nn.Module
    train: Rows
    queries: Rows
    loss: str
    layers: list[str]  # the scored ones: all that kronfluence supports, apart from a language model's head


def part(rows: Rows, which: slice | Tensor) -> Rows:
    return {name: x[which] for name, x in rows[0].items()}, rows[1][which]


def layers_like(model: nn.Module, glob: str) -> list[str]:
    kinds = (nn.Linear, nn.Conv2d, transformers.pytorch_utils.Conv1D)
    return [name for name, layer in model.named_modules() if isinstance(layer, kinds) and fnmatchcase(name, glob)]


def fine_tuned(name: str, model: nn.Module, rows: Rows, rate: float, epochs: int = 1, batch: int = 16) -> nn.Module:
    """Cached, so that every tool scores the same weights."""
    path = tasks.CACHE / f"{name}-weights.pt"
    if not path.exists():
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, fused=True)
        for _ in range(epochs):
            for chosen in torch.randperm(len(rows[1])).split(batch):
                inputs, labels = part(rows, chosen)
                optimizer.zero_grad()
                model.eval()(**inputs, labels=labels).loss.backward()
                optimizer.step()
        tasks.CACHE.mkdir(exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval()


def tokenized(name: str, texts: list[str]) -> dict[str, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(texts, truncation=True, max_length=TOKENS, padding=True, return_tensors="pt")
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def minilm(data: Path, rows: int) -> Task:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    reviews = (
        tasks.table(data / "food_reviews_train.csv")[:rows] + tasks.table(data / "food_reviews_test.csv")[:QUERIES]
    )
    every = (
        tokenized(name, [row["review"] for row in reviews]),
        torch.tensor([int(r["score"] == "great") for r in reviews]),
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    model = fine_tuned(f"minilm-{rows}", model, part(every, slice(rows)), 5e-5)
    return Task(
        model, part(every, slice(rows)), part(every, slice(rows, None)), "cross_entropy", layers_like(model, "*")
    )


def passages(data: Path, count: int, words: int) -> list[str]:
    text = (data / "pride_and_prejudice.txt").read_text(encoding="utf-8").split()
    return [" ".join(text[start : start + words]) for start in range(0, count * words, words)]


def language_rows(texts: list[str]) -> Rows:
    inputs = tokenized("distilbert/distilgpt2", texts)
    return inputs, inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)


def distilgpt2(data: Path, rows: int) -> Task:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    every = language_rows(passages(data, rows + QUERIES, 24))
    layers = layers_like(model, "transformer.h.*")
    return Task(model, part(every, slice(rows)), part(every, slice(rows, None)), "causal_lm", layers)


def resnet18(data: Path, rows: int) -> Task:
    with np.load(data / "fashion.npz") as file:
        images, labels = (torch.from_numpy(file[key][: rows + QUERIES]) for key in ("x", "y"))
    pixels = F.interpolate((images[:, None] / 255 - 0.286) / 0.353, PIXELS, mode="bilinear").repeat(1, 3, 1, 1)
    every = {"pixel_values": pixels}, labels.long()
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
    )
    model = fine_tuned(f"resnet18-{rows}", model, part(every, slice(rows)), 1e-4)
    return Task(
        model, part(every, slice(rows)), part(every, slice(rows, None)), "cross_entropy", layers_like(model, "*")
    )


TASKS = {task.__name__: task for task in (minilm, distilgpt2, resnet18)}


def load(name: str, data: Path, rows: int) -> Task:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return TASKS[name](Path(data), rows)
