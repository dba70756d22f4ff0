"""Judge whether a model has forgotten."""
