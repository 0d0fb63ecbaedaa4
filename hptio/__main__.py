"""The `hptio` program."""

import gc


def run() -> None:
    """Run a command. Modules leave no garbage, so the collector is spared the search of them."""
    gc.disable()
    import hptio.folders.inventory  # noqa: F401  Every command that reads needs it.
    from hptio.cli import main

    gc.freeze()
    gc.enable()
    try:
        main(prog_name="hptio")
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()
