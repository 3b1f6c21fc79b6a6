"""`python -m granular` is the `granular` command."""

from granular_cli import script

if __name__ == "__main__":
    script()
