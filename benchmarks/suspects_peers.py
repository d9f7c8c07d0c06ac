"""kronfluence's self-influence and cleanlab's label quality, in the peers' environment: FOLDER TASK SEED...

For each seed it prints, as JSON, each setting's share of the flipped labels in the first tenth of its ranking.
"""

import gc
import json
import sys
import tempfile

import kronfluence
import numpy as np
import torch
from cleanlab.rank import get_label_quality_scores

import tasks
from kronfluence_peer import Peer

DAMPINGS = (None, 1e-8, 1e-3, 1e-1)
QUALITIES = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")


def shares(task: tasks.Task, flipped: np.ndarray) -> dict[str, list[float]]:
    with torch.no_grad():
        chances = task.trained()(task.train[0]).double().softmax(1).numpy()
    qualities = [get_label_quality_scores(task.train[1].numpy(), chances, method=method) for method in QUALITIES]
    influences = []
    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(task, folder)
        gc.freeze()
        peer.fit()
        for damping in DAMPINGS:
            settings = kronfluence.ScoreArguments(damping_factor=damping)
            peer.analyzer.compute_self_scores(str(damping), "ekfac", peer.train, 128, settings)
            influences.append(peer.analyzer.load_self_scores(str(damping))["all_modules"].numpy())
    return {
        "cleanlab": [tasks.share_found(-quality, flipped) for quality in qualities],
        "kronfluence": [tasks.share_found(influence, flipped) for influence in influences],
    }


if __name__ == "__main__":
    clean = tasks.load(sys.argv[2], sys.argv[1])
    print(json.dumps({seed: shares(*clean.with_flipped_labels(int(seed))) for seed in sys.argv[3:]}))
