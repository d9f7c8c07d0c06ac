"""kronfluence on the benchmark's tasks. It runs in an environment of its own:

    make peers
    benchmarks/.peers/bin/python benchmarks/kronfluence_peer.py accuracy mlp --data FOLDER

`accuracy` writes benchmarks/.cache/TASK-kronfluence.npz, with [queries, rows] margin scores for each damping.
`speed` prints JSON.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable

import kronfluence
import numpy as np
import torch
from kronfluence.utils.dataset import DataLoaderKwargs
from torch import Tensor, nn

import tasks

# None is kronfluence's heuristic, a tenth of each layer's mean eigenvalue; 1e-8 is its default.
DAMPINGS = (None, 1e-8, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)


class OneHotLinear(nn.Module):
    """An embedding as a linear layer: kronfluence would otherwise leave its parameters out of the scores."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.linear = nn.Linear(embedding.num_embeddings, embedding.embedding_dim, bias=False)
        self.linear.weight.data = embedding.weight.data.T.contiguous()

    def forward(self, tokens: Tensor) -> Tensor:
        one_hot = torch.zeros(*tokens.shape, self.linear.in_features)
        return self.linear(one_hot.scatter_(-1, tokens[..., None], 1.0))


class Batches(torch.utils.data.TensorDataset):
    """Gathers a batch in one step, so that the loader's work on each row is not charged to kronfluence."""

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(rows)]


class Margin(kronfluence.Task):
    def __init__(self, task: tasks.Task) -> None:
        self.task = task

    def compute_train_loss(self, batch: tasks.Rows, model: nn.Module, sample: bool = False) -> Tensor:
        outputs, targets = model(batch[0]), batch[1]
        if sample and self.task.loss == "mse":
            # With this variance, the squared gradient averages to the loss's second derivative.
            targets = torch.normal(outputs.detach(), 0.5**0.5)
        elif sample:
            targets = torch.multinomial(outputs.detach().softmax(1), 1)[:, 0]
        return self.task.losses(outputs, targets).sum()

    def compute_measurement(self, batch: tasks.Rows, model: nn.Module) -> Tensor:
        return self.task.margins(model(batch[0]), batch[1]).sum()

    def get_attention_mask(self, batch: tasks.Rows) -> dict[str, Tensor] | None:
        return None if batch[0].is_floating_point() else {"embedding.linear": (batch[0] != 0).long()}


class Peer:
    """One task's trained model in kronfluence, which keeps its factors and scores in `folder`."""

    def __init__(self, task: tasks.Task, folder: str, fit_batch: int = 128, score_batch: int = 1024) -> None:
        self.train, self.fit_batch, self.score_batch = Batches(*task.train), fit_batch, score_batch
        model, margin = task.trained(), Margin(task)
        for name, layer in list(model.named_children()):
            if isinstance(layer, nn.Embedding):
                setattr(model, name, OneHotLinear(layer))
        model = kronfluence.prepare_model(model, margin)
        self.analyzer = kronfluence.Analyzer(task.name, model, margin, cpu=True, disable_tqdm=True, output_dir=folder)
        self.analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=tuple))

    def fit(self) -> None:
        torch.manual_seed(0)
        self.analyzer.fit_all_factors("ekfac", self.train, self.fit_batch, overwrite_output_dir=True)

    def scores(self, queries: tasks.Rows, damping: float | None = None) -> Tensor:
        """[queries, rows]: the change in each query's margin if the row is removed."""
        self.analyzer.compute_pairwise_scores(
            "scores",
            "ekfac",
            Batches(*queries),
            self.train,
            per_device_query_batch_size=len(queries[0]),
            per_device_train_batch_size=self.score_batch,
            score_args=kronfluence.ScoreArguments(damping_factor=damping),
            overwrite_output_dir=True,
        )
        return self.analyzer.load_pairwise_scores("scores")["all_modules"] / len(self.train)


def accuracy(task: tasks.Task, peer: Peer) -> None:
    path = tasks.CACHE / f"{task.name}-kronfluence.npz"
    if not path.exists():
        peer.fit()
        np.savez(path, **{str(damping): peer.scores(task.queries, damping).numpy() for damping in DAMPINGS})


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def speed(task: tasks.Task, peer: Peer) -> None:
    def top_ten(queries: slice) -> Tensor:
        x, y = task.queries
        return peer.scores((x[queries], y[queries])).abs().topk(10).indices

    def one_query() -> float:
        return statistics.median([seconds(top_ten, slice(i, i + 1)) for i in range(8)][1:])

    figures = {
        "fit_seconds": seconds(peer.fit),
        "query_seconds": one_query(),
        "all_queries_seconds": seconds(top_ten, slice(None)),
    }
    # kronfluence collects garbage several times a call, which is most of a small query. Time it without too.
    gc.freeze()
    figures["query_seconds_gc_frozen"] = one_query()
    figures["all_queries_seconds_gc_frozen"] = seconds(top_ten, slice(None))
    figures["peak_rss_bytes"] = tasks.peak_bytes()
    print(json.dumps(figures))


def main() -> None:
    commands = {"accuracy": accuracy, "speed": speed}
    parser = argparse.ArgumentParser(description="Measure kronfluence on one of the benchmark's tasks.")
    parser.add_argument("command", choices=commands)
    parser.add_argument("name", choices=tasks.TASKS)
    parser.add_argument("--data", required=True, help="the folder of data sets")
    arguments = parser.parse_args()
    task = tasks.load(arguments.name, arguments.data)
    with tempfile.TemporaryDirectory() as folder:
        commands[arguments.command](task, Peer(task, folder))


if __name__ == "__main__":
    main()
