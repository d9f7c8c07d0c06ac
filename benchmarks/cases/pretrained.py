"""Pretrained models. The scored layers are all that kronfluence supports, apart from a language model's head."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from cases.case import Case, Rows, cached, part
from cases.recipes import table

TOKENS, PIXELS, QUERIES = 32, 64, 8
ROWS = {"minilm": 2000, "resnet18": 1000, "distilgpt2": 200}


def fine_tuned(name: str, model: nn.Module, rows: Rows, rate: float, epochs: int = 1, batch: int = 16) -> nn.Module:
    def train() -> dict[str, Tensor]:
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, fused=True)
        for _ in range(epochs):
            for chosen in torch.randperm(len(rows[1])).split(batch):
                inputs, labels = part(rows, chosen)
                model.eval()(**inputs, labels=labels).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    model.load_state_dict(cached(f"{name}-{len(rows[1])}-weights", train))
    return model.eval()


def _classifier(name: str, model: nn.Module, rows: Rows, rate: float) -> Case:
    train, queries = part(rows, slice(-QUERIES)), part(rows, slice(-QUERIES, None))
    return Case(
        name, fine_tuned(name, model, train, rate), "cross_entropy", None, train, queries, scored="*", large=True
    )


def tokenized(name: str, texts: list[str]) -> dict[str, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(texts, truncation=True, max_length=TOKENS, padding=True, return_tensors="pt")
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def minilm(data: Path, rows: int) -> Case:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    reviews = table(data / "food_reviews_train.csv")[:rows] + table(data / "food_reviews_test.csv")[:QUERIES]
    inputs = tokenized(name, [row["review"] for row in reviews])
    labels = torch.tensor([int(row["score"] == "great") for row in reviews])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    return _classifier("minilm", model, (inputs, labels), 5e-5)


def passages(data: Path, count: int, words: int) -> list[str]:
    text = (data / "pride_and_prejudice.txt").read_text(encoding="utf-8").split()
    return [" ".join(text[start : start + words]) for start in range(0, count * words, words)]


def language_rows(texts: list[str]) -> Rows:
    inputs = tokenized("distilbert/distilgpt2", texts)
    return inputs, inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)


def distilgpt2(data: Path, rows: int) -> Case:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    every = language_rows(passages(data, rows + QUERIES, 24))
    train, queries = part(every, slice(rows)), part(every, slice(rows, None))
    return Case("distilgpt2", model, "causal_lm", None, train, queries, scored="transformer.h.*", large=True)


def resnet18(data: Path, rows: int) -> Case:
    with np.load(data / "fashion.npz") as file:
        images, labels = (torch.from_numpy(file[key][: rows + QUERIES]) for key in ("x", "y"))
    pixels = F.interpolate((images[:, None] / 255 - 0.286) / 0.353, PIXELS, mode="bilinear").repeat(1, 3, 1, 1)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
    )
    return _classifier("resnet18", model, ({"pixel_values": pixels}, labels.long()), 1e-4)


def load(name: str, data: Path, rows: int | None) -> Case:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return {"minilm": minilm, "resnet18": resnet18, "distilgpt2": distilgpt2}[name](data, rows or ROWS[name])
