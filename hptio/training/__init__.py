"""Background saves, a folder of steps, and loading in place."""
