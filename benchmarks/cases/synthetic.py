"""Five models on seeded synthetic rows, each in three sizes."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor, nn

from cases.case import Case, Rows, cached, forward, linear_case
from cases.recipes import dense

QUERIES, CANDIDATES, TOKENS, WORDS, PIXELS = 100, 500, 32, 256, 16
# The factors of the rows and of the parameters. "warm-up" only loads what each tool imports on first use.
SIZES = {"base": (1, 1), "rows": (10, 1), "parameters": (1, 10), "warm-up": (0.2, 1)}


def _split(x: Tensor, y: Tensor) -> list[Rows]:
    sizes = [len(x) - QUERIES - CANDIDATES, QUERIES, CANDIDATES]
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def _table(rows: float, columns: int) -> Tensor:
    """Correlated columns of unequal spread."""
    mixing = torch.randn(columns, columns) / columns**0.5 + torch.eye(columns)
    return torch.randn(int(rows) + QUERIES + CANDIDATES, columns) @ mixing * torch.logspace(-1, 0, columns)


def _drawn(logits: Tensor) -> Tensor:
    return torch.multinomial((3 * logits / logits.std()).softmax(1), 1)[:, 0]


def ridge(rows: float, width: int) -> Case:
    x = _table(10_000 * rows, 100 * width)
    return linear_case("ridge", Ridge(1.0), *_split(x, x @ torch.randn(x.shape[1]) / 10 + torch.randn(len(x))))


def logistic(rows: float, width: int) -> Case:
    x = _table(3_000 * rows, 100 * width)
    y = _drawn(x @ torch.randn(x.shape[1], 2)).float()
    return linear_case("logistic", LogisticRegression(tol=1e-6, max_iter=1000), *_split(x, y))


def _trained(name: str, module: nn.Module, loss: str, x: Tensor, y: Tensor) -> Case:
    case = Case(name, module.eval(), loss, 1e-3, *_split(x, y))

    def train() -> dict[str, Tensor]:
        optimizer = torch.optim.Adam(module.parameters(), 3e-3, weight_decay=case.l2)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 400)
        for rows in torch.randint(len(case.train[0]), (400, 64)):
            case.losses(forward(module, x[rows]), y[rows]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return module.state_dict()

    module.load_state_dict(cached(f"synthetic-{name}-{len(x)}-{case.parameters}", train))
    return case


def mlp(rows: float, width: int) -> Case:
    x, hidden = _table(5_000 * rows, 64), {1: 192, 10: 672}[width]
    y = _drawn((x @ torch.randn(64, 16) / 4).tanh() @ torch.randn(16, 6))
    return _trained("mlp", dense(64, hidden, hidden, 6, activation=nn.GELU), "cross_entropy", x, y)


def cnn(rows: float, width: int) -> Case:
    y = torch.randint(4, (int(1_000 * rows) + QUERIES + CANDIDATES,))
    coarse = torch.randn(4, 3, 4, 4)[y] / 3 + torch.randn(len(y), 3, 4, 4)
    x = (F.interpolate(coarse, PIXELS, mode="bilinear").sigmoid() * 255).round() / 255
    channels = {1: 16, 10: 52}[width]
    module = nn.Sequential(
        *(nn.Conv2d(3, channels, 3, padding=1), nn.SiLU(), nn.Conv2d(channels, 2 * channels, 3, 2, 1), nn.SiLU()),
        *(nn.Conv2d(2 * channels, 4 * channels, 3, 2, 1), nn.SiLU(), nn.AvgPool2d(4), nn.Flatten()),
        nn.Linear(4 * channels, 4),
    )
    return _trained("cnn", module, "cross_entropy", x, y)


def llama(rows: float, width: int) -> Case:
    import transformers

    following = torch.randn(WORDS, 8) @ torch.randn(8, WORDS)
    words = [torch.randint(WORDS, (int(500 * rows) + QUERIES + CANDIDATES,))]
    while len(words) < TOKENS:
        words.append(_drawn(following[words[-1]]))
    hidden = {1: 64, 10: 200}[width]
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    x = torch.stack(words, 1)
    case = _trained("llama", transformers.LlamaForCausalLM(config), "causal_lm", x, x)
    for key, parameter in case.module.named_parameters():
        parameter.requires_grad_("_proj" in key)
    return replace(case, scored="*_proj")


CASES = {case.__name__: case for case in (ridge, logistic, mlp, cnn, llama)}


def load(name: str, size: str) -> Case:
    torch.manual_seed(0)
    return CASES[name](*SIZES[size])


@functools.cache
def tokenizer() -> Any:
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0")
