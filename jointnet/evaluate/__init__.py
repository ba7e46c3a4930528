"""Metrics, corpus protocols and reports."""
