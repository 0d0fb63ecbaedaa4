"""A file of any other format, inside zstd. Read only."""
