"""The entry point of `python -m grapery`."""

from grapery.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
