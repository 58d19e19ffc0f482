"""Times sql-source beside the tools that people combine today. docs/performance.md gives the method."""

from pathlib import Path

FOLDER = Path(__file__).parent
CACHE = FOLDER / "cache"
