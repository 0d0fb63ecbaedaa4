"""NVIDIA NeMo's .nemo archives. Read only."""
