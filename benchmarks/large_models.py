"""A pretrained model through gRPC, on the sketch index, beside kronfluence."""

import statistics

import numpy as np

import large_tasks
from harness import data_folder, peak_megabytes, peer, report, served, timed


def main() -> None:
    arguments = data_folder(
        __doc__,
        task={"choices": large_tasks.TASKS, "default": "minilm"},
        rows={"type": int, "default": 2000},
        alone={"action": "store_true", "help": "leave the peer out"},
    )
    task = large_tasks.load(arguments.task, arguments.data, arguments.rows)
    options = {"loss": task.loss, "parameters": [f"{layer}.*" for layer in task.layers]}
    with served() as (client, server):
        build, model = timed(client.register, "large", task.model, task.train, **options)
        each = [large_tasks.part(task.queries, slice(at, at + 1)) for at in range(large_tasks.QUERIES)]
        times, tops = zip(*(timed(lambda query=query: next(model.influence(query))) for query in each), strict=True)
        memory, query = peak_megabytes(server), statistics.median(times[1:])
        info, estimate = model.info, client.estimate(task.model, task.train, **options)
        report(f"{arguments.task}: {info.rows} rows, {info.parameters / 1e6:.1f}M scored parameters", info.index)
        report("Registration", f"{build:.0f} s (estimated: {estimate.build_seconds:.0f} s)")
        report("A warm query", f"{query:.2f} s, rescoring {statistics.median(top.rescored for top in tops):.0f} rows")
        report("The server's peak memory", f"{memory:.0f} MB, of which the index is {info.index_bytes / 1e6:.0f} MB")
        scores = model.scores(task.queries)

    recall = np.mean([np.isin(np.argsort(-np.abs(own))[:10], top.rows) for own, top in zip(scores, tops, strict=True)])
    report(
        "Of the exhaustive top 10, returned",
        f"{recall:.1%} (the build measured {info.recall:.1%})",
        "95%",
        recall >= 0.95,
    )
    error = max(np.abs(top.scores / own[top.rows] - 1).max() for own, top in zip(scores, tops, strict=True))
    report("Their largest relative error", f"{error:.0e}", "2%", error <= 0.02)
    size = info.index_bytes / info.rows
    report("Index for each row", f"{size / 1e3:.1f} KB", "64 KB", size <= 64_000)
    if not arguments.alone:
        theirs = peer("kronfluence_large.py", arguments.task, arguments.rows, arguments.data)
        gain = theirs["query_seconds"] / query
        report("kronfluence's query", f"{theirs['query_seconds']:.1f} s: {gain:.1f}×", "20× at 2,000 rows", gain >= 20)
        first, ours = theirs["fit_seconds"] + theirs["query_seconds"], build + times[0]
        report(
            "From nothing to the first answer",
            f"{ours:.0f} s against {first:.0f} s: {first / ours:.1f}×",
            "2×",
            first >= 2 * ours,
        )
        report("kronfluence's peak memory", f"{theirs['peak_rss_bytes'] / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
