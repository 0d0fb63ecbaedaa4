"""The archives of `torch.jit.save`, as state dicts. Read only."""
