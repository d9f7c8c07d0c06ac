"""Fine-tunes distilgpt2 on invented facts among ordinary passages, and asks which passage taught each."""

import numpy as np
import torch
import transformers

from cases import pretrained
from cases.case import Case
from harness import options, report, served
from timing import timed

PLACES = """Velmora Tarquist Obrenia Zundara Quillmere Brastow Yelvenna Druskar Mirathel Koventry
    Ashvolen Pendrix Ulmarra Fenwhistle Gorvath Ilsabrook Jorrendal Nimbrath Ravoska Sultherby"""
GOODS = """copper honey wool glass pepper timber silk marble cheese amber
    salt paper leather coffee silver rope barley soap ink butter"""


def main() -> None:
    arguments = options(__doc__, passages={"type": int, "default": 180}, facts={"type": int, "default": 20})
    facts = list(zip(PLACES.split(), GOODS.split(), strict=True))[: arguments.facts]
    texts = pretrained.passages(arguments.data, arguments.passages, 16)
    texts += [f"The island of {place} is known for exporting {good} to its neighbours." for place, good in facts]
    order = np.random.default_rng(0).permutation(len(texts))
    train, taught_by = pretrained.language_rows([texts[at] for at in order]), order.argsort()[arguments.passages :]
    # Each question is worded unlike its passage, and only the answer's token counts.
    inputs, labels = pretrained.language_rows([f"Merchants sail to {place} to buy {good}" for place, good in facts])
    last = inputs["attention_mask"].sum(1, keepdim=True) - 1
    labels = labels.masked_fill(torch.arange(labels.shape[1]) != last, -100)

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.requires_grad_(False).transformer.h.requires_grad_(True)
    model = pretrained.fine_tuned("planted", model, train, 1e-4, epochs=3, batch=8)
    case = Case("planted", model, "causal_lm", None, train, (inputs, labels), scored="transformer.h.*")
    with served() as (client, _):
        seconds, registered = timed(client.register, "planted", model, train, **case.options)
        report(f"Registration ({registered.info.index}, recall {registered.info.recall})", f"{seconds:.0f} s")
        seconds, tops = timed(lambda: list(registered.influence(case.queries, top_k=3, select="positive")))
    found = sum(row in top.rows for row, top in zip(taught_by, tops, strict=True))
    figure = (
        f"{found} of {len(facts)}, in {seconds:.0f} s, rescoring {np.median([top.rescored for top in tops]):.0f} rows"
    )
    report("Facts whose passage is in the top 3", figure)


if __name__ == "__main__":
    main()
