"""Publish the catalog's pending commit to each table's Delta log. Every step can be repeated."""

from __future__ import annotations

from sql_source.destinations.lake import manifest
from sql_source.destinations.lake.buckets import Bucket, in_parallel
from sql_source.destinations.lake.catalog import LakeCatalog
from sql_source.destinations.lake.delta import DeltaLog


def publish(bucket: Bucket, catalog: LakeCatalog, keep_seconds: float) -> None:
    versions: dict[str, int | None] = {}

    def publish_table(name: str) -> None:
        before, after = catalog.published.get(name), catalog.pending[name]
        log = DeltaLog(bucket, after.name)
        if not after.columns:
            # The oldest go first, so that no reader takes an earlier version for the last.
            for path in sorted(catalog.listing):
                if path.startswith(f"{after.folder}/_delta_log/"):
                    bucket.delete(path)
        elif after.folder not in catalog.logs:
            versions[name] = log.create(after, catalog.commit, keep_seconds)
        else:
            is_same = before and before.columns == after.columns and before.files == after.files
            versions[name] = (
                before.version if before and is_same else log.update(before, after, catalog.commit)
            )
            if name in catalog.erasing:
                log.forget_history()

    if manifest.NAME in catalog.retired:  # first, so that nobody reads stale rows through it
        bucket.delete(manifest.NAME)
    for rank in sorted(set(map(_rank, catalog.pending))):
        in_parallel(publish_table, [name for name in catalog.pending if _rank(name) == rank])
    catalog.with_published(versions).swap_in(bucket)  # if this loses, another run has published it too


def _rank(table: str) -> int:
    """Publish archives and quarantines first, so that no row is missing, and the record of the load last."""
    if table.endswith(("__deleted", "__quarantine")):
        return 0
    return 2 if table.startswith(("_sql_source_", "_dlt_")) else 1
