"""What the files of a checkpoint are called."""

import re

INDEX_SUFFIX = ".index.json"
MANIFEST = "ranks.manifest"
RANK_FILE = re.compile(r"rank-[0-9]{5,}-[0-9a-f]{16}\.hpt")
