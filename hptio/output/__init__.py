"""The writing half of the commands that write models: `convert`, `export` and `merge`."""
