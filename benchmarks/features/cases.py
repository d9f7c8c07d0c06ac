"""Five models on seeded synthetic rows, each in three sizes. The peers' environment imports this file too."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks import CACHE, Rows, dense

QUERIES, ACCURACY_QUERIES, CANDIDATES, GROUP = 100, 8, 500, 50
TOKENS, WORDS, PIXELS = 32, 256, 16
# The factors of the rows and of the parameters. "warm-up" only loads what each tool imports on first use.
SIZES = {"base": (1, 1), "10× rows": (10, 1), "10× parameters": (1, 10), "warm-up": (0.2, 1)}


@dataclass(frozen=True)
class Case:
    name: str
    module: nn.Module
    loss: str
    l2: float
    train: Rows
    queries: Rows
    candidates: Rows
    estimator: Any = None  # what leaveout is given in place of the module

    @property
    def layers(self) -> dict[str, nn.Module]:
        """The scored ones. They are all that every peer supports."""
        return {
            name: layer
            for name, layer in self.module.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad
        }

    @property
    def parameters(self) -> int:
        return sum(p.numel() for p in self.module.parameters() if p.requires_grad)

    def row_losses(self, outputs: Any, targets: Tensor) -> Tensor:
        if self.loss == "causal_lm":
            return F.cross_entropy(outputs.logits[:, :-1].mT, targets[:, 1:], reduction="none").sum(1)
        if self.loss == "cross_entropy":
            return F.cross_entropy(outputs, targets, reduction="none")
        function = F.mse_loss if self.loss == "mse" else F.binary_cross_entropy_with_logits
        return function(outputs[..., 0], targets, reduction="none")


def _split(x: Tensor, y: Tensor) -> list[Rows]:
    sizes = [len(x) - QUERIES - CANDIDATES, QUERIES, CANDIDATES]
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def _table(rows: float, columns: int) -> Tensor:
    """Correlated columns of unequal spread."""
    mixing = torch.randn(columns, columns) / columns**0.5 + torch.eye(columns)
    return torch.randn(int(rows) + QUERIES + CANDIDATES, columns) @ mixing * torch.logspace(-1, 0, columns)


def _drawn(logits: Tensor) -> Tensor:
    return torch.multinomial((3 * logits / logits.std()).softmax(1), 1)[:, 0]


def _linear(name: str, estimator: Any, loss: str, l2: float, x: Tensor, y: Tensor) -> Case:
    train, *others = _split(x, y)
    estimator.fit(*(part.double().numpy() for part in train))
    module = nn.Sequential(nn.Linear(x.shape[1], 1))
    module[0].weight.data[:], module[0].bias.data[:] = map(torch.tensor, (estimator.coef_, estimator.intercept_))
    return Case(name, module, loss, l2 / len(train[0]), train, *others, estimator)


def ridge(rows: float, width: int) -> Case:
    from sklearn.linear_model import Ridge

    x = _table(10_000 * rows, 100 * width)
    return _linear("ridge", Ridge(1.0), "mse", 2.0, x, x @ torch.randn(x.shape[1]) / 10 + torch.randn(len(x)))


def logistic(rows: float, width: int) -> Case:
    from sklearn.linear_model import LogisticRegression

    x = _table(3_000 * rows, 100 * width)
    y = _drawn(x @ torch.randn(x.shape[1], 2)).float()
    return _linear("logistic", LogisticRegression(tol=1e-6, max_iter=1000), "binary_cross_entropy", 1.0, x, y)


def _trained(name: str, module: nn.Module, loss: str, x: Tensor, y: Tensor, scored: str = "") -> Case:
    """The weights are cached, so that every tool scores the same ones."""
    case = Case(name, module.eval(), loss, 1e-3, *_split(x, y))
    path = CACHE / f"features-{name}-{len(x)}-{case.parameters}.pt"
    if not path.exists():
        optimizer = torch.optim.Adam(module.parameters(), 3e-3, weight_decay=case.l2)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 400)
        for rows in torch.randint(len(case.train[0]), (400, 64)):
            optimizer.zero_grad()
            case.row_losses(module(x[rows]), y[rows]).mean().backward()
            optimizer.step()
            schedule.step()
        CACHE.mkdir(exist_ok=True)
        torch.save(module.state_dict(), path)
    module.load_state_dict(torch.load(path))
    module.zero_grad()
    for key, parameter in module.named_parameters():
        parameter.requires_grad_(scored in key)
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
    return _trained("llama", transformers.LlamaForCausalLM(config), "causal_lm", x, x, scored="_proj")


CASES = {case.__name__: case for case in (ridge, logistic, mlp, cnn, llama)}


def load(name: str, size: str) -> Case:
    torch.manual_seed(0)
    return CASES[name](*SIZES[size])


def head(rows: Rows, count: int) -> Rows:
    return rows[0][:count], rows[1][:count]


@functools.cache
def tokenizer() -> Any:
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0")


def texts(tokens: Tensor) -> list[str]:
    return [" ".join(f"w{n}" for n in row) for row in tokens.tolist()]
