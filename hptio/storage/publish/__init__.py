"""Writing local files and folders atomically: they appear whole or not at all."""
