"""Find files, on disk or on S3, and read them as typed chunks."""

from sql_source.extract.files.file_set import FileSet, guessed, holding_all
from sql_source.extract.files.folder import File, Folder
from sql_source.extract.files.options import ReaderOptions
from sql_source.extract.files.reader import NO_VALUES, SUFFIXES, arrow_columns

__all__ = [
    "NO_VALUES",
    "SUFFIXES",
    "File",
    "FileSet",
    "Folder",
    "ReaderOptions",
    "arrow_columns",
    "guessed",
    "holding_all",
]
