"""Reading byte ranges and writing files atomically, on local disks, at URLs and on the Hub.

Nothing here knows what the bytes mean. A `Source` is read, a `Sink` is written, and a `Folder`
gives both by name.
"""
