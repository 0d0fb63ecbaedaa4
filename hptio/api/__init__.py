"""The front door: `save`, `load`, `open`, `load_into`, `Writer` and the mixins."""
