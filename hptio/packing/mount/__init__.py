"""`hptio mount`: a read-only view of a folder as it would be unpacked."""
