"""Finding the files of a data set, and opening compressed ones."""

from polyshard.data.files.names import extension, megatron_sibling
from polyshard.data.files.search import Files, find_files

__all__ = ["Files", "extension", "find_files", "megatron_sibling"]
