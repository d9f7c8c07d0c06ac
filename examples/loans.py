"""Which loans decided this refusal? A scikit-learn Pipeline on a table with text columns and empty cells.

python examples/loans.py FOLDER/credit.csv
"""

import sys

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import leaveout

loans = pd.read_csv(sys.argv[1])
x, x_new, y, _ = train_test_split(loans.drop(columns="Status"), loans.Status, random_state=0)
columns = make_column_transformer(
    (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), make_column_selector(dtype_include="number")),
    (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
)
pipeline = make_pipeline(columns, LogisticRegression(solver="newton-cholesky")).fit(x, y)

refused = x_new.iloc[[abs(pipeline.predict_proba(x_new)[:, 0] - 0.56).argmin()]]
print("This application is refused:", refused.to_string(), "", sep="\n")

with leaveout.local() as client:
    model = client.register("loans", pipeline, (x, y))
    print(next(model.influence(refused, top_k=5, select="negative", with_rows=True)), end="\n\n")
    flip = model.smallest_flip(refused)
    print(flip, end="\n\n")
    model.report(refused).save("loans.html")

pipeline[-1].fit(pipeline[:-1].transform(x.drop(flip.ids)), y.drop(flip.ids))
print(f"Refitted without those loans, the model says {pipeline.predict(refused)[0]!r}. There is more in loans.html.")
