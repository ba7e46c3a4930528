"""File input and output: audio, per-channel files, CSV tables and atomic writes."""
