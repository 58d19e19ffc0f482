import sys

from sql_source.cli import main

if __name__ == "__main__":
    sys.exit(main())
