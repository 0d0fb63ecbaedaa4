"""The writing half of the commands that write models: `convert` and `merge`."""
