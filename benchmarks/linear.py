"""Logistic regression on two Fashion-MNIST classes (2,000 × 784), against scikit-learn's own refits."""

import statistics

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from sklearn.linear_model import LogisticRegression

from harness import data_folder, median_seconds, report, served, timed

ROWS, REFITS, GROUP = 2000, 200, 50
SHIRTS = (0, 6)  # T-shirts and shirts, the hardest pair


def losses(classifier, x, y):
    return np.logaddexp(0, np.where(y == SHIRTS[1], -1, 1) * classifier.decision_function(x))


def exact_fit(x, y):
    return LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)


def main() -> None:
    with np.load(data_folder(__doc__).data / "fashion.npz") as file:
        (x, y), (query_x, query_y) = (
            (images[chosen].reshape(len(chosen), -1) / 255, labels[chosen])
            for images, labels in ((file["x"], file["y"]), (file["query_x"], file["query_y"]))
            for chosen in [np.flatnonzero(np.isin(labels, SHIRTS))[:ROWS]]
        )
    fits = {
        solver: statistics.median(
            timed(LogisticRegression(solver=solver, max_iter=1000).fit, x, y)[0] for _ in range(5)
        )
        for solver in ("lbfgs", "newton-cholesky", "newton-cg", "liblinear")
    }
    solver = min(fits, key=fits.get)
    report(f"One scikit-learn fit (its fastest solver, {solver})", f"{fits[solver] * 1e3:.0f} ms")

    with served() as (client, _), grpc.insecure_channel(client.address) as channel:
        classifier, registrations, firsts = LogisticRegression(max_iter=1000).fit(x, y), [], []
        for number in range(5):  # each name is built anew
            seconds, model = timed(client.register, f"shirts-{number}", classifier, (x, y))
            registrations.append(seconds)
            firsts.append(timed(model.leave_one_out, method="newton")[0])
        what = f"Registration ({model.info.regime}, logits up to {model.info.distance:.2f} off)"
        report(what, f"{statistics.median(registrations):.2f} s")
        found, times = {}, {}
        for method in ("newton", "auto", "first_order"):
            times[method], found[method] = timed(model.leave_one_out, method=method)
        times["newton"] = statistics.median(firsts)
        share = fits[solver] / times["newton"]
        report(
            "newton, all rows, first call", f"{times['newton'] * 1e3:.0f} ms, {share:.1f}× one fit", "faster", share > 1
        )
        gain, refitted = ROWS * fits[solver] / times["auto"], (found["auto"].method == "refit").mean()
        report(
            f"auto, all rows ({refitted:.0%} refitted)",
            f"{times['auto']:.2f} s, {gain:.0f}× refits",
            "100×",
            gain >= 100,
        )

        check, nothing = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        rounds = [
            (
                median_seconds(lambda _: check(nothing), 400),
                median_seconds(lambda i: list(model.influence((query_x[i : i + 1], query_y[i : i + 1]))), len(query_y)),
            )
            for _ in range(5)
        ]
        empty, query = np.median(rounds, axis=0)
        report("An empty gRPC call (a health check)", f"{empty * 1e3:.2f} ms")
        report(
            "A warm top-10 query", f"{query * 1e3:.2f} ms, {query / empty:.1f}× that", "within 5×", query <= 5 * empty
        )
        group = next(model.influence((query_x, query_y), aggregate=True, top_k=GROUP)).rows
        seconds, effect = timed(model.without, group, (query_x, query_y))

    full = exact_fit(x, y)
    truth = losses(exact_fit(np.delete(x, group, 0), np.delete(y, group)), query_x, query_y) - losses(
        full, query_x, query_y
    )
    error = np.linalg.norm(effect.change - truth) / np.linalg.norm(truth)
    report(
        f"A group of {GROUP} ({seconds * 1e3:.0f} ms): error against its refit", f"{error:.1e}", "0.1%", error <= 1e-3
    )

    largest = np.argsort(found["auto"].loss - found["auto"].loo_loss)[: REFITS // 8]
    samples = {"random": np.random.default_rng(0).choice(ROWS, REFITS, replace=False), "most affected": largest}
    for name, rows in samples.items():
        after = [losses(exact_fit(np.delete(x, row, 0), np.delete(y, row)), x[[row]], y[[row]])[0] for row in rows]
        truth = after - losses(full, x[rows], y[rows])
        misses = {method: np.abs((loo.loo_loss - loo.loss)[rows] - truth) for method, loo in found.items()}
        errors = {method: miss.sum() / np.abs(truth).sum() for method, miss in misses.items()}
        print(f"Error in the loss change, {len(rows)} {name} rows (total absolute error / total change; worst row):")
        for method, error in errors.items():
            met = None if method == "first_order" else error <= 0.01
            report(f"  {method}", f"{error:.3%}; {(misses[method] / truth).max():.3%}", "1%", met)
        closer = errors["first_order"] / errors["newton"]
        report("  newton is closer than first_order by", f"{closer:.0f}×", "20×", closer >= 20)


if __name__ == "__main__":
    main()
