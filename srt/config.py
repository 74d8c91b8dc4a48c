"""`SFTConfig` with the curation options."""

from dataclasses import dataclass

from trl import SFTConfig

from srt.options import CurationOptions


@dataclass
class SRTConfig(CurationOptions, SFTConfig):
    """Every field of `SFTConfig`, and those of `srt.options.CurationOptions`."""

    def __post_init__(self) -> None:
        self.check_curation()
        super().__post_init__()
