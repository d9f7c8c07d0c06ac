"""A Pipeline on real loans against refits of its last step: leaving rows out, and smallest flips."""

import statistics
from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import leaveout
from harness import median_seconds, options, report, served
from timing import timed

ROWS, FLIPS, MOST_ROWS = 3500, 40, 300


def loan_pipeline() -> Pipeline:
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    return make_pipeline(columns, LogisticRegression(solver="newton-cholesky", tol=1e-12))


def main() -> None:
    loans = pd.read_csv(options(__doc__).data / "credit.csv").sample(frac=1, random_state=0)
    labels, frame = loans.pop("Status").to_numpy(), loans
    pipeline = loan_pipeline().fit(frame[:ROWS], labels[:ROWS])
    features, signs = pipeline[:-1].transform(frame), np.where(labels == "good", 1, -1)

    def without(rows: np.ndarray) -> LogisticRegression:
        return clone(pipeline[-1]).fit(np.delete(features[:ROWS], rows, 0), np.delete(labels[:ROWS], rows))

    def losses(fit: LogisticRegression) -> np.ndarray:
        return np.logaddexp(0, -signs * fit.decision_function(features))

    with served() as (client, _):
        seconds, model = timed(client.register, "loans", pipeline, (frame[:ROWS], labels[:ROWS]))
        report(f"Registration ({model.info.regime})", f"{seconds:.2f} s")
        query = median_seconds(lambda n: next(model.influence(frame.iloc[[ROWS + n]], with_rows=True)), range(100))
        report("A warm query from a frame, with its rows", f"{1e3 * query:.1f} ms")

        loo, before = model.leave_one_out(), losses(pipeline[-1])
        change = loo.loo_loss - loo.loss
        rows = np.union1d(np.arange(100), np.argsort(change)[-25:])
        error = np.abs(change[rows] / [losses(without([row]))[row] - before[row] for row in rows] - 1).max()
        report(f"Leave-one-out: the worst of {len(rows)} rows against refits", f"{error:.2%}")
        real = (losses(without(rows)) - before)[ROWS:]
        error = np.abs(model.without(rows, (frame[ROWS:], labels[ROWS:])).change - real).max() / np.abs(real).max()
        report("Those rows as a group", f"{error:.0e}")

        def judged(query: object, measure: object, value: Callable[[LogisticRegression], float]) -> tuple:
            """The flip and its time; whether it is real; and the fewest ranked rows that flip, if any do."""
            was = np.sign(value(pipeline[-1]))
            seconds, flip = timed(model.smallest_flip, query, measure=measure, max_rows=MOST_ROWS)
            ranked = np.argsort(np.sign(flip.before) * model.scores(query, measure=measure)[0])
            counts = range(1, len(flip.rows) + 1) if flip.flipped else range(20, MOST_ROWS + 1, 20)
            plain = next((count for count in counts if was * value(without(ranked[:count])) < 0), counts[-1] + 1)
            return flip, seconds, was * value(without(flip.rows)) < 0, plain

        outcomes = [
            judged(frame.iloc[[row]], "margin", lambda fit, row=row: fit.decision_function(features[[row]])[0])
            for row in range(ROWS, ROWS + FLIPS)
        ]
        outcomes += [
            judged(None, leaveout.Parameter("coef", column), lambda fit, column=column: fit.coef_[0, column])
            for column in range(features.shape[1])
        ]

    flipped = [(len(flip.rows), real, plain) for flip, _, real, plain in outcomes if flip.flipped]
    sizes, real, plain = np.array(flipped).T
    report(f"Flips found within {MOST_ROWS} rows", f"{len(flipped)} of {len(outcomes)}")
    report("Their median time", f"{statistics.median(seconds for flip, seconds, *_ in outcomes if flip.flipped):.2f} s")
    report("Those that flip in a scikit-learn refit", f"{real.sum():.0f}")
    figure = f"{(sizes < plain).sum()} smaller, {(sizes == plain).sum()} equal, {(sizes > plain).sum()} larger"
    report("Against the shortest first-order ranking that flips", figure)
    missed = sum(not flip.flipped and plain <= MOST_ROWS for flip, _, _, plain in outcomes)
    report("Flips that the ranking finds and the search does not", missed)


if __name__ == "__main__":
    main()
