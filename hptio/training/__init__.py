"""Saving during training: `save_async` and `CheckpointManager`."""
