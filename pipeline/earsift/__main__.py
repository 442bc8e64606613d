"""The entry point of `python -m earsift`."""

from earsift.cli import main

if __name__ == "__main__":
    main()
