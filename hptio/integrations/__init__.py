"""Plug-ins that let other libraries use `.hpt` files. Each is imported only when it is used."""
