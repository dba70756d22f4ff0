"""A model in one file, which several processes change and predict from."""
