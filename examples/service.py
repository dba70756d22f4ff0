"""A service whose workers share one durable model.

    MODEL_FILE=loans.db uvicorn --app-dir examples service:app --workers 2

It checks nobody's identity, so put it behind something that does.
"""

import os
from typing import Any

import pandas as pd
from fastapi import FastAPI, HTTPException

from mumi_gpu import DurableModel

live = DurableModel.open(os.environ["MODEL_FILE"])
app = FastAPI()


@app.post("/predict")
def predict(rows: list[dict[str, Any]]) -> dict[str, Any]:
    try:
        shares = live.predict_proba(pd.DataFrame(rows))
    except ValueError as error:
        raise HTTPException(422, str(error)) from error
    return {"classes": live.classes_.tolist(), "probabilities": shares.tolist()}


@app.delete("/customers/{customer}")
def delete(customer: str, ticket: str) -> dict[str, Any]:
    """A client that gets no answer sends the same ticket again, to any worker."""
    try:
        return live.unlearn(ids=[customer], request_id=ticket).to_dict()
    except ValueError as error:
        raise HTTPException(422, str(error)) from error
