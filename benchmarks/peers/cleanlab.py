"""cleanlab's label quality scores."""

import numpy as np
from cleanlab.rank import get_label_quality_scores


def doubts(labels: np.ndarray, out_of_fold: np.ndarray) -> list[np.ndarray]:
    """From out-of-fold probabilities, with each score that it offers, plain and adjusted for the classes."""
    settings = [(method, adjust) for method in ("self_confidence", "normalized_margin") for adjust in (False, True)]
    return [
        -get_label_quality_scores(labels, out_of_fold, method=method, adjust_pred_probs=adjust)
        for method, adjust in [*settings, ("confidence_weighted_entropy", False)]
    ]
