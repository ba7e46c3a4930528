"""`python -m jointnet` is the `jointnet` command."""

from jointnet.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
