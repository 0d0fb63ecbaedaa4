"""From a path, a folder or a URL to a `Checkpoint`, and back.

Reading starts in `opening`, and writing in `writing`. `inventory` lists the checkpoints of a whole
tree, and every change to a folder goes through a `transaction`.

Throughout, `inside` is the path of a subfolder, with slashes, and "" for the top.
"""
