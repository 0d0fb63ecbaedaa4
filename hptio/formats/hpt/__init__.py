"""The `.hpt` format. docs/reference/format.md specifies it."""
