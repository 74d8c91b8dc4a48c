"""`SFTTrainer`, curating its data as it trains."""

import inspect
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, cast

from transformers import DataCollator, TrainingArguments
from trl import SFTConfig, SFTTrainer

from srt.config import SRTConfig
from srt.data.sample import Row
from srt.data.tables import Rows, preview
from srt.models import Model, load_processor
from srt.reflection.chat import ChatBackend
from srt.reflection.prompts import Prompts
from srt.reflection.protocol import RewriteCheck, TeacherFunction
from srt.reflection.teacher import Teacher
from srt.selection.decision import Policy, Rule
from srt.training.data import Formatting, Processor, TrainingData
from srt.training.mixin import CurationMixin
from srt.training.setup import Setup, read_options
from srt.upstream import FormattingFunction

_TRL_PARAMETERS = list(inspect.signature(SFTTrainer.__init__).parameters)


class SRTTrainer(CurationMixin, SFTTrainer):
    """An `SFTTrainer` that scores, checks and selects each batch's rows with the model that it is training.

    Args:
        model: A model, or its name or folder.
        args: An `SRTConfig`, or any config that `SFTTrainer` takes.
        data_collator: As for `SFTTrainer`. It must return `labels`.
        train_dataset: A data set, a list of rows, a file, a folder or a Hub id.
        eval_dataset: As for `SFTTrainer`. It is never filtered.
        processing_class: The tokenizer. By default, the model's own.
        teacher: A function that rewrites a row. To use a model, set `teacher_model` instead.
        policy: A function that ranks the rows that pass the checks.
        rules: Functions that each get a sample, and return None or a word for its fault.
        prompts: What a `teacher_model` is asked.
        rewrite_check: A function that can veto a rewrite.
        **keywords: `SFTTrainer`'s other arguments, and any curation option of `SRTConfig`.
    """

    def __init__(
        self,
        model: str | Model,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Rows | list[Row] | str | PathLike | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: Processor | None = None,
        *more: object,
        teacher: TeacherFunction | ChatBackend | None = None,
        policy: Policy | None = None,
        rules: Sequence[Rule] = (),
        prompts: Prompts | None = None,
        rewrite_check: RewriteCheck | None = None,
        **keywords: Any,
    ) -> None:
        if train_dataset is None:
            raise ValueError("`train_dataset` is required.")
        keywords |= dict(zip(_TRL_PARAMETERS[_TRL_PARAMETERS.index("processing_class") + 1 :], more, strict=False))
        for_trl = {name: keywords.pop(name) for name in _TRL_PARAMETERS if name in keywords}
        name = model if isinstance(model, str) else str(model.config.name_or_path)
        args, options = read_options(_as_sft_config(args, name), keywords)
        data = TrainingData(train_dataset, options, args)
        self._setup = Setup(options, data, Teacher(options, teacher, prompts, rewrite_check), policy, rules)

        # The rows and the teacher are tried before the model is loaded.
        revision = cast(dict, args.model_init_kwargs or {}).get("revision")
        processor = processing_class or load_processor(
            name, revision=revision, trust_remote_code=args.trust_remote_code
        )
        processor = data.checked_processor(Formatting(processor, for_trl.get("formatting_func")))
        self._setup.connect_teacher()
        super().__init__(model, args, data_collator, data.raw, eval_dataset, processor, **for_trl)
        self.join(self._setup, prepared_by_us=True)

    def curation_setup(self) -> Setup:
        return self._setup

    def prepare_rows(
        self,
        rows: Rows,
        processor: Processor,
        function: FormattingFunction | None,
        packing: bool,
        by_trl: Callable[[Rows, FormattingFunction | None], Rows],
    ) -> Rows:
        def finish(rows: Rows) -> Rows:
            return by_trl(rows, None if "input_ids" in preview(rows)[0] else function)

        return self._setup.data.prepare(rows, Formatting(processor, function, self.chat_template), packing, finish)


def _as_sft_config(args: TrainingArguments | None, model_name: str) -> SFTConfig:
    if args is None:
        return SRTConfig(f"{model_name.split('/')[-1]}-SRT")
    return args if isinstance(args, SFTConfig) else SFTConfig(**args.to_dict() | {"hub_token": args.hub_token})
