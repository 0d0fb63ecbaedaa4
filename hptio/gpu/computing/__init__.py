"""The GPU back end of expressions: a routine becomes one kernel, checked against the host."""
