"""Inference for the model of a nested `infer`, whose posterior becomes a value of the outer model."""
