"""A file of any other format, inside gzip. Read only."""
