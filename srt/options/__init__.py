"""Each option, declared once. Standard library only, so that the command line starts at once."""

from srt.options.base import option
from srt.options.columns import ColumnOptions
from srt.options.curation import REJECTIONS, CurationOptions, Mode, Reason, SelectionPolicy
from srt.options.teacher import TeacherOptions

__all__ = [
    "REJECTIONS",
    "ColumnOptions",
    "CurationOptions",
    "Mode",
    "Reason",
    "SelectionPolicy",
    "TeacherOptions",
    "option",
]
