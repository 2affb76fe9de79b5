"""Where the `preempt` command starts."""

import gc


def main() -> None:
    # Searching the imported modules for garbage would take a quarter of a short command's time.
    gc.disable()
    from .commands import tree

    gc.freeze()
    gc.set_threshold(20_000)  # Exports make millions of short-lived rows, with no cycles.
    gc.enable()
    tree.main()


if __name__ == "__main__":
    main()
