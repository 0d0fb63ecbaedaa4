def printable(text: str) -> str:
    """With control and formatting characters spelled out, so that no terminal acts on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
