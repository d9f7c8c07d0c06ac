"""An MLP (109k parameters, 5,000 Fashion-MNIST rows) through gRPC, beside kronfluence."""

import numpy as np

import tasks
from harness import data_folder, median_seconds, peak_megabytes, peer, report, served, timed


def main() -> None:
    data = data_folder(__doc__).data
    task = tasks.load("mlp", data)
    network, (x, y) = task.trained(), task.queries
    theirs = peer("kronfluence_peer.py", "speed", "mlp", "--data", data)
    with served() as (client, server):
        # The first registration of a process, so it includes loading torch.export.
        seconds, model = timed(client.register, "mlp", network, task.train, loss=task.loss, l2=task.l2)
        ours = {
            "fit_seconds": seconds,
            "query_seconds": median_seconds(
                lambda i: list(model.influence((x[i : i + 1], y[i : i + 1]), measure="margin")), len(y)
            ),
            "all_queries_seconds": median_seconds(lambda _: list(model.influence(task.queries, measure="margin")), 6),
        }
        memory = peak_megabytes(server), sum(map(peak_megabytes, server.children(recursive=True)))
        tops = list(model.influence(task.queries, measure="margin"))
        exhaustive = np.argsort(-np.abs(model.scores(task.queries, measure="margin")), axis=1)[:, :10]

    for key, what, target in (
        ("fit_seconds", "Registration, against its fit", 2),
        ("query_seconds", "One warm top-10 query", 100),
        ("all_queries_seconds", f"{len(y)} top-10 queries", 8),
    ):
        gain = theirs[key] / ours[key]
        report(what, f"{ours[key]:.4f} s against {theirs[key]:.3f} s: {gain:.1f}×", f"{target}×", gain >= target)
        if frozen := theirs.get(f"{key}_gc_frozen"):
            report("  with kronfluence's garbage collection frozen", f"{frozen:.3f} s: {frozen / ours[key]:.1f}×")
    limit = theirs["peak_rss_bytes"] / 1e6
    figure = f"{memory[0]:.0f} + {memory[1]:.0f} MB against {limit:.0f} MB"
    report("Peak memory, server + Redis", figure, "no higher", sum(memory) <= limit)
    recall = np.mean([np.isin(best, top.rows).mean() for best, top in zip(exhaustive, tops, strict=True)])
    rescored = np.mean([top.rescored for top in tops])
    report("Of the exhaustive top 10, returned", f"{recall:.1%}, after rescoring {rescored:.0f} rows")


if __name__ == "__main__":
    main()
