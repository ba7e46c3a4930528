"""Ablations: a run per setting and seed, and a table of them all."""
