"""Reading the checkpoints that other libraries spread over several files.

`finding` recognises those that are opened by their folder, and `related` those where one file
leads to the others.
"""
