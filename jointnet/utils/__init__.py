"""Errors, validation, progress bars, HTML templates, plots and shipped resources."""
