"""Users' tables, and the rows that a model knows or holds."""
