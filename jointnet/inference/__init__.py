"""Recordings and live streams: chunking, VAD, diarization, endpointing, transcripts and their formats."""
