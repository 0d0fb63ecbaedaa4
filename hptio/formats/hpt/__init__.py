"""The `.hpt` format. docs/format.md specifies it."""
