"""Readers for speech corpora in their distributed directory layouts."""
