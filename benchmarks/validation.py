"""`validate` against retraining from scratch, and on set-ups that are wrong on purpose."""

import numpy as np
import torch

import retraining
import tasks
from harness import data_folder, report, served, timed

QUERIES = 64


def main() -> None:
    data = data_folder(__doc__).data
    with served() as (client, _):
        for name in ("mlp", "text", "lending"):
            task = tasks.load(name, data)
            network, (x, y), options = task.trained(), task.train, {"loss": task.loss, "l2": task.l2}
            queries = tuple(part[:QUERIES] for part in task.queries)
            model = client.register(name, network, task.train, **options)
            seconds, found = timed(model.validate, queries)
            report(
                f"{name}: {found.mark}, in {seconds:.0f} s",
                f"correlation {found.correlation:.2f}, slope {found.slope:.2f}",
            )

            # From scratch without the very same groups, with the seed that the model had.
            kept = [~np.isin(np.arange(len(y)), group) for group in found.groups]
            real = retraining.centred(
                np.array([retraining.measure(task, task.fit(0, keep))[0][:QUERIES] for keep in kept])
            )
            predicted, actual = retraining.centred(found.predicted), retraining.centred(found.actual)
            correlation, slope = (
                np.corrcoef(predicted.ravel(), real.ravel())[0, 1],
                (predicted * real).sum() / (predicted**2).sum(),
            )
            report("  The same by retraining from scratch", f"correlation {correlation:.2f}, slope {slope:.2f}")
            report(
                "  validate's refits against those",
                f"correlation {np.corrcoef(actual.ravel(), real.ravel())[0, 1]:.2f}",
            )

            wrong = {
                "labels in another order": ((x, y[torch.randperm(len(y))]), options),
                "damping 1e-8": (task.train, options | {"l2": 0.0, "damping": 1e-8}),
                "damping 100": (task.train, options | {"damping": 100.0}),
            }
            for fault, (train, settings) in wrong.items():
                found = client.register("wrong", network, train, **settings).validate(queries, groups=6)
                figure = f"{found.mark}: correlation {found.correlation:.2f}, slope {found.slope:.2g}"
                report(f"  With {fault}", figure, "poor", found.mark == "poor")


if __name__ == "__main__":
    main()
