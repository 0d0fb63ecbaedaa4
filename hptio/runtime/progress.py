import sys

from hptio.runtime.text import printable


class ProgressBar:
    """Bytes done, drawn on standard error if that is a terminal."""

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

    @classmethod
    def on_terminal(cls, label: str) -> "ProgressBar | None":
        return cls(label) if sys.stderr.isatty() else None

    def expect(self, nbytes: int) -> None:
        self._total += nbytes
        self._bar.update(self._task, total=self._total)

    def advance(self, nbytes: int) -> None:
        self._bar.advance(self._task, nbytes)

    def close(self) -> None:
        self._bar.stop()
