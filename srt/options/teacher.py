"""Which teacher to ask, and how."""

from dataclasses import dataclass

from srt.options.base import Options, option


@dataclass
class TeacherOptions(Options):
    teacher_model: str | None = option(None, "A transformers model to run here, or a model at `teacher_base_url`.")
    teacher_base_url: str | None = option(None, "An OpenAI-compatible server. Its key comes from SRT_TEACHER_API_KEY.")
    teacher_max_calls: int = option(1000, "The most teacher calls to make, over all ranks and resumes.")
    teacher_max_tokens: int = option(1024, "The longest reply to ask for.")
    teacher_concurrency: int = option(8, "Calls in flight at once, or a local teacher's batch size.")
    teacher_cache: str | None = option(None, "The SQLite file of replies. Runs that name the same file share them.")

    def check_teacher(self) -> None:
        if self.teacher_base_url and not self.teacher_model:
            raise ValueError("`teacher_base_url` needs `teacher_model`: the model's name on that server.")
        if "@" in (self.teacher_base_url or "") or "?" in (self.teacher_base_url or ""):
            raise ValueError(
                "`teacher_base_url` is logged, so it can't hold a login or query. Use SRT_TEACHER_API_KEY."
            )
        for name, least in (("teacher_max_calls", 0), ("teacher_max_tokens", 1), ("teacher_concurrency", 1)):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < least:
                raise ValueError(f"`{name}` must be a whole number, {least} or more, not {getattr(self, name)!r}.")
