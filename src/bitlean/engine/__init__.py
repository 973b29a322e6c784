"""A model that runs: its weights, its batches, its head and its caches."""
