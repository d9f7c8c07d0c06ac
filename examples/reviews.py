"""Why did this review get that label? MiniLM, fine-tuned on a few hundred reviews.

python examples/reviews.py FOLDER/food_reviews_train.csv
"""

import sys

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import leaveout

NAME, LABELS, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", ["other", "great"], 48
reviews = pd.read_csv(sys.argv[1], nrows=500)

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
network = AutoModelForSequenceClassification.from_pretrained(NAME, id2label=dict(enumerate(LABELS)))
# leaveout scores the parameters that require gradients: here, the last two layers and the head.
for frozen in (network.bert.embeddings, network.bert.encoder.layer[:4]):
    frozen.requires_grad_(False)
optimiser = torch.optim.AdamW(network.parameters(), 3e-4)
for rows in torch.cat([torch.randperm(len(reviews)) for _ in range(3)]).split(20):
    batch = reviews.iloc[rows.tolist()]
    inputs = tokenizer(list(batch.review), truncation=True, max_length=TOKENS, padding=True, return_tensors="pt")
    optimiser.zero_grad()
    network(**inputs, labels=torch.tensor([LABELS.index(label) for label in batch.score])).loss.backward()
    optimiser.step()

review = "The coffee arrived stale and tasted burnt. I would not order it again."
with leaveout.local() as client:
    train = reviews.review, reviews.score
    model = client.register("reviews", network, train, loss="cross_entropy", tokenizer=tokenizer, max_length=TOKENS)
    # Without a target the measure is the predicted label's margin, which falls when a row that backs it is removed.
    print(review, next(model.influence(review, top_k=5, select="negative", with_rows=True)), sep="\n")
    model.report([review], suspects=10, validate=False).save("reviews.html")
print("There is more in reviews.html.")
