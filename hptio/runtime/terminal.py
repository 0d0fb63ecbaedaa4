"""Output for a terminal: escaping untrusted text, and the progress bar."""

import sys


def printable(text: str) -> str:
    """The text with control and formatting characters escaped, so no terminal acts on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class ProgressBar:
    """A bar on standard error that shows how many bytes are done."""

    def __init__(self, label: str) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(file=sys.stderr),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(printable(label), total=None)
        self._total = 0
        self._bar.start()

    def expect(self, nbytes: int) -> None:
        """Add to the total."""
        self._total += nbytes
        self._bar.update(self._task, total=self._total)

    def advance(self, nbytes: int) -> None:
        self._bar.advance(self._task, nbytes)

    def close(self) -> None:
        self._bar.stop()
