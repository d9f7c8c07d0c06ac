"""`leaveout demo`: explains a wrong prediction on scikit-learn's digits, and checks the answer by refitting."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from leaveout.display.tables import format_table
from leaveout.in_process import local

_SHOWN = 8
_SCALE, _DARKEST = 5, 16
_DIGIT, _GAP, _CAPTION = 96, 16, 44


def _fit(x: np.ndarray, y: np.ndarray) -> Any:
    return LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y)


def run(picture: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / _SCALE, labels, test_size=0.25, random_state=0)
    classifier = _fit(x, y)
    chances = classifier.predict_proba(x_test)
    wrong = np.flatnonzero(chances.argmax(1) != y_test)
    print(f"Trained logistic regression on {len(x)} digits. It gets {len(wrong)} of {len(x_test)} test digits wrong.")

    case = wrong[np.argsort(chances[wrong, y_test[wrong]])[len(wrong) // 2]]
    image, truth, guess = x_test[[case]], y_test[case], chances[case].argmax()
    query = (image, y_test[[case]])
    with local() as client:
        model = client.register("digits", classifier, (x, y))
        hurting = next(model.influence(query, top_k=_SHOWN, select="negative"))
        helping = next(model.influence(query, top_k=_SHOWN, select="positive"))
        effect = model.without(hurting.rows, query)

    title = f"It takes test digit {case}, a {truth}, for a {guess}. These training digits pushed it there most:"
    columns = {"row": hurting.rows, "label": y[hurting.rows], "change in loss if removed": hurting.scores}
    print("", format_table(title, columns), sep="\n")

    refitted = _fit(np.delete(x, hurting.rows, 0), np.delete(y, hurting.rows))
    losses = [effect.before[0], effect.before[0] + effect.change[0], -refitted.predict_log_proba(image)[0, truth]]
    columns = {"": ["as trained", "leaveout predicts", "a real refit gives"], "loss": losses}
    print("", format_table(f"What if those {_SHOWN} were left out?", columns), sep="\n")
    print(f"The refitted model takes it for a {refitted.predict(image)[0]}.")

    strips = [("The test digit", [(image[0], f"is a {truth}\ntaken for a {guess}")])]
    for title, top in (("Training digits that hurt", hurting), ("Training digits that helped", helping)):
        scored = zip(top.rows, top.scores, strict=True)
        strips.append((title, [(x[row], f"row {row}: a {y[row]}\n{score:+.3f}") for row, score in scored]))
    _draw(strips).save(picture, "PNG")
    print(f"\nThe digits are drawn in {picture}.")


def _draw(strips: Sequence[tuple[str, Sequence[tuple[np.ndarray, str]]]]) -> Image.Image:
    height = _DIGIT + 2 * _CAPTION
    canvas = Image.new("L", (_GAP + _SHOWN * (_DIGIT + _GAP), _GAP + len(strips) * height), 255)
    pen = ImageDraw.Draw(canvas)
    for line, (title, digits) in enumerate(strips):
        top = _GAP + line * height
        pen.text((_GAP, top), title, 0, ImageFont.load_default(20))
        for place, (pixels, caption) in enumerate(digits):
            left = _GAP + place * (_DIGIT + _GAP)
            digit = Image.fromarray((240 - 240 * _SCALE / _DARKEST * pixels.reshape(8, 8)).astype(np.uint8))
            canvas.paste(digit.resize((_DIGIT, _DIGIT), Image.Resampling.NEAREST), (left, top + 30))
            pen.text((left, top + 34 + _DIGIT), caption, 0, ImageFont.load_default(14))
    return canvas
