"""How tensors come from others, found from their values: for `match`, and for predictions."""
