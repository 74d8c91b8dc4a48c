"""What the model card says about curation. It is published, so it holds counts and settings, and no text or path."""

import re
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from srt.options import CurationOptions, Mode
from srt.reflection.teacher import Teacher
from srt.reporting.census import Counts
from srt.reporting.summary import summary

_START, _END = "<!-- srt: curation -->", "<!-- /srt -->"
_ALWAYS_SHOWN = ("curation_mode", "selection_policy", "keep_ratio")
_SHOWN_IF_CHANGED = ("drop_duplicates", "min_ifd", "max_ifd", "max_rifd", "reflect_on", "rewrite_share")
_METHODS = {
    Mode.FILTER: "The model scored and checked each row as it trained, and was trained only on the rows that it kept.",
    Mode.REWEIGHT: "The model scored and checked each row as it trained, and the rows that passed were weighted.",
    Mode.OBSERVE: "The model scored and checked each row as it trained, but was trained on all of them.",
    Mode.OFF: "Curation was off: no row was scored or checked.",
}


def curation_section(options: CurationOptions, teacher: Teacher, counts: Counts, asked: Mapping[str, float]) -> str:
    mode = Mode(options.curation_mode)
    shown = [*_ALWAYS_SHOWN, *(name for name in _SHOWN_IF_CHANGED if name in options.changed())]
    facts = [
        *summary(mode, counts, asked),
        f"Teacher: {_name_of(teacher) if asked else 'none'}.",
        f"Settings: {', '.join(f'`{name}={getattr(options, name)}`' for name in shown)}.",
    ]
    method = f"Trained with srt (Selective Reflection-Tuning, applied during training). {_METHODS[mode]}"
    return "\n".join(["## Data curation", "", method, "", *(f"- {fact}" for fact in facts)])


def add_to_card(folder: Path, section: str) -> None:
    """Put the section in place of an earlier one, and leave the rest of the card as it is."""
    path, block = folder / "README.md", f"{_START}\n{section}\n{_END}"
    text = path.read_text("utf-8") if path.exists() else _new_card(folder)
    text, replaced = re.subn(f"(?s){_START}.*?{_END}", lambda _: block, text)
    path.write_text(text if replaced else f"{text.rstrip()}\n\n{block}\n", "utf-8")


def _new_card(folder: Path) -> str:
    data = ModelCardData(library_name="transformers", pipeline_tag="text-generation", tags=["trl", "sft"])
    return ModelCard(f"---\n{data}\n---\n\n# {folder.resolve().name}\n").content


def _name_of(teacher: Teacher) -> str:
    """A Hub id is public. Of a path or an address, only the last part is."""
    if name := teacher.options.teacher_model:
        is_public = re.fullmatch(r"\w[\w.:@-]*(/[\w.:@-]+)?", name) and not Path(name).exists()
        return f"`{name if is_public else Path(name).name}`"
    name = getattr(teacher.function, "__name__", "")
    return f"the function `{name}`" if name.isidentifier() else "the training script's own"
