"""Find files, on disk or on S3, and read them as typed chunks."""

from sql_source.extract.files.folder import File, Folder
from sql_source.extract.files.options import ReaderOptions
from sql_source.extract.files.reader import SUFFIXES, FileReader, arrow_columns

__all__ = ["SUFFIXES", "File", "FileReader", "Folder", "ReaderOptions", "arrow_columns"]
