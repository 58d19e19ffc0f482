"""Sources of rows. `compat.imports` supplies the names that a script reaches through `dlt.sources`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sql_source.core.credentials import ConnectionStringCredentials as ConnectionStringCredentials
    from sql_source.sources.hints import Incremental

    incremental = Incremental
    sql_database: Any
    sql_table: Any
