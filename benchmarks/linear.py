"""Logistic regression on two Fashion-MNIST classes (2,000 × 784), against scikit-learn's own refits."""

import copy
import statistics

import grpc
import numpy as np
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from sklearn.linear_model import LogisticRegression

from cases.case import GROUP, linear_case
from harness import duration, factor, median_seconds, options, peer, report, served
from timing import timed

SHIRTS = (0, 6)  # T-shirts and shirts, the hardest pair
PEER_ERROR = 0.01  # of the loss changes, which scikit-learn's refits may have so as to be faster


def losses(classifier: LogisticRegression, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, (1 - 2 * y) * classifier.decision_function(x))


def main() -> None:
    arguments = options(__doc__, rows={"type": int, "default": 2000}, refits={"type": int, "default": 200})
    with np.load(arguments.data / "fashion.npz") as file:
        (x, y), queries = (
            (images[chosen].reshape(len(chosen), -1) / 255, 1.0 * (labels[chosen] == SHIRTS[1]))
            for images, labels in ((file["x"], file["y"]), (file["query_x"], file["query_y"]))
            for chosen in [np.flatnonzero(np.isin(labels, SHIRTS))[: arguments.rows]]
        )

    with served() as (client, _), grpc.insecure_channel(client.address) as channel:
        classifier, found, times = LogisticRegression(max_iter=1000).fit(x, y), {}, {}
        for method in ("first_order", "newton", "auto"):
            runs = []
            for number in range(3):  # each name is built anew
                build, model = timed(client.register, f"{method}-{number}", classifier, (x, y))
                seconds, found[method] = timed(model.leave_one_out, method=method)
                runs.append(build + seconds)
            times[method] = statistics.median(runs)
            report(f"Registration, and all rows by {method}", duration(times[method]))
        report("  Of which it refits", f"{(found['auto'].method == 'refit').mean():.0%}")

        check, nothing = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        report("An empty gRPC call (a health check)", duration(median_seconds(check, [nothing])))
        singles = zip(queries[0][:, None], queries[1][:, None], strict=True)
        report("A warm top-10 query", duration(median_seconds(lambda query: list(model.influence(query)), singles)))
        group = next(model.influence(queries, aggregate=True, top_k=GROUP)).rows
        seconds, effect = timed(model.without, group, queries)

    exact = LogisticRegression(solver="newton-cholesky", tol=1e-12, warm_start=True)
    case = linear_case("shirts", exact, *(tuple(map(torch.from_numpy, rows)) for rows in ((x, y), queries)))

    def change(rows: np.ndarray, *judged: np.ndarray) -> np.ndarray:
        refit = copy.deepcopy(exact).fit(np.delete(x, rows, 0), np.delete(y, rows))
        return losses(refit, *judged) - losses(exact, *judged)

    error = np.linalg.norm(effect.change - (truth := change(group, *queries))) / np.linalg.norm(truth)
    report(f"A group of {GROUP}, and its error against a refit", f"{duration(seconds)}, {error:.1e}")
    samples = {
        "most affected": np.argsort(found["auto"].loss - found["auto"].loo_loss)[: arguments.refits // 8],
        "random": np.random.default_rng(0).choice(len(y), arguments.refits, replace=False),
    }
    for name, rows in samples.items():
        truth = np.concatenate([change(row, x[[row]], y[[row]]) for row in rows])
        print(f"Error in the loss change, {len(rows)} {name} rows (total absolute error / total change; worst row):")
        for method, loo in found.items():
            miss = np.abs((loo.loo_loss - loo.loss)[rows] - truth)
            report(f"  {method}", f"{miss.sum() / np.abs(truth).sum():.3%}; {(miss / truth).max():.3%}")
    seconds, settings = peer("sklearn", "fastest_refit", case, rows[:16], truth[:16], PEER_ERROR)
    report("One refit by scikit-learn, at its fastest", f"{duration(seconds)}, with {settings}")
    report("A refit for each row, over registration and auto", factor(len(y) * seconds / times["auto"]))


if __name__ == "__main__":
    main()
