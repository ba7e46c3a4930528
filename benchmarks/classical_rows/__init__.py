"""The rows of classical.py. A module's `generate_rows()` yields (task, peer, jointnet's call, the peer's call)."""
