"""Each option, declared once. Standard library only, so that the command line starts at once."""

from srt.options.base import option
from srt.options.columns import ColumnOptions
from srt.options.curation import CurationOptions
from srt.options.teacher import TeacherOptions

__all__ = ["ColumnOptions", "CurationOptions", "TeacherOptions", "option"]
