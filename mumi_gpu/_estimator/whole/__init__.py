"""Whole estimators: pipelines, searches and other wrappers that have forests in them."""
