"""Watching a training run: its steps are recorded, and a bad one is replayed, explained and mended."""
