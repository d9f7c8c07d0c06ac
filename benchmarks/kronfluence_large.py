"""kronfluence on one large model, in the peers' environment: TASK ROWS FOLDER. It prints JSON."""

import gc
import json
import sys
import tempfile

import kronfluence
import torch
import torch.nn.functional as F
from kronfluence.utils.dataset import DataLoaderKwargs
from torch import Tensor, nn

import large_tasks
import tasks
from kronfluence_peer import seconds


class Batches(torch.utils.data.Dataset):
    def __init__(self, rows: large_tasks.Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows[1])

    def __getitems__(self, numbers: list[int]) -> dict[str, Tensor]:
        inputs, labels = large_tasks.part(self.rows, torch.tensor(numbers))
        return inputs | {"labels": labels}


class Loss(kronfluence.Task):
    def __init__(self, task: large_tasks.Task) -> None:
        self.task = task

    def compute_train_loss(self, batch: dict[str, Tensor], model: nn.Module, sample: bool = False) -> Tensor:
        logits, labels = model(**{name: x for name, x in batch.items() if name != "labels"}).logits, batch["labels"]
        if self.task.loss == "causal_lm":
            logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        if sample:
            labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0].masked_fill(labels == -100, -100)
        return F.cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch: dict[str, Tensor], model: nn.Module) -> Tensor:
        return self.compute_train_loss(batch, model)

    def get_influence_tracked_modules(self) -> list[str]:
        return self.task.layers

    def get_attention_mask(self, batch: dict[str, Tensor]) -> Tensor | None:
        return batch.get("attention_mask")


def main(name: str, rows: str, data: str) -> None:
    task = large_tasks.load(name, data, int(rows))
    for path in task.layers:  # kronfluence does not know GPT-2's transposed linear layers
        if hasattr(old := task.model.get_submodule(path), "nf"):
            new = nn.Linear(*old.weight.shape)
            new.weight.data, new.bias = old.weight.data.T.contiguous(), old.bias
            task.model.set_submodule(path, new)
    loss, train = Loss(task), Batches(task.train)
    with tempfile.TemporaryDirectory() as folder:
        model = kronfluence.prepare_model(task.model, loss)
        analyzer = kronfluence.Analyzer(name, model, loss, cpu=True, disable_tqdm=True, output_dir=folder)
        analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=dict))
        gc.freeze()  # it collects garbage several times a call
        query = Batches(large_tasks.part(task.queries, slice(1)))
        figures = {
            "fit_seconds": seconds(analyzer.fit_all_factors, "ekfac", train, 32),
            "query_seconds": seconds(analyzer.compute_pairwise_scores, "scores", "ekfac", query, train, 1, 32),
        }
    print(json.dumps(figures | {"peak_rss_bytes": tasks.peak_bytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
