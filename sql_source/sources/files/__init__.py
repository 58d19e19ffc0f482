"""Find files, on disk or on S3, and read them as typed chunks."""

from sql_source.sources.files.file_set import FileSet, guessed
from sql_source.sources.files.folder import File, Folder
from sql_source.sources.files.options import ReaderOptions
from sql_source.sources.files.reader import SUFFIXES, arrow_columns
from sql_source.sources.files.text_types import NO_VALUES

__all__ = [
    "NO_VALUES",
    "SUFFIXES",
    "File",
    "FileSet",
    "Folder",
    "ReaderOptions",
    "arrow_columns",
    "guessed",
]
