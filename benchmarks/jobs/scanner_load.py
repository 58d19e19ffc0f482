"""What a user would type with no tool at all: CREATE TABLE AS, through DuckDB's own scanner."""

from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

import duckdb
from load import DATASET, DUCKDB_FILE, asked

url = urlsplit(asked().source)
kind = url.scheme.partition("+")[0].replace("postgresql", "postgres")
address = url.path[1:] if kind == "sqlite" else f"{kind}://{url.netloc}{url.path}"
package = Path(import_module(f"duckdb_extension_{kind}_scanner").__file__).parent
[extension] = package.rglob("*.duckdb_extension")

with duckdb.connect(DUCKDB_FILE, config={"autoinstall_known_extensions": False}) as db:
    db.execute(f"LOAD '{extension}'; ATTACH '{address}' AS source (TYPE {kind}, READ_ONLY); USE source")
    for (table,) in db.execute("SHOW TABLES").fetchall():
        copy = f"{Path(DUCKDB_FILE).stem}.{DATASET}"
        db.execute(f"CREATE SCHEMA IF NOT EXISTS {copy}; CREATE TABLE {copy}.{table} AS FROM {table}")
