"""`SFTTrainer`, curating its data as it trains."""

import inspect
from typing import Any

from trl import SFTConfig, SFTTrainer

from srt.config import SRTConfig
from srt.data.files import preview
from srt.models import load_tokenizer
from srt.reflection.prompts import Prompts
from srt.reflection.protocol import RewriteCheck, TeacherFunction
from srt.selection.policies import Policy
from srt.training.data import Formatting
from srt.training.engine import Engine

_SFT_SIGNATURE = inspect.signature(SFTTrainer.__init__)


class SRTTrainer(SFTTrainer):
    """Takes `SFTTrainer`'s arguments, and any of `SRTConfig`'s curation options as keywords.

    `train_dataset` may also be a list of rows, a file or a Hub id. `teacher` rewrites rejected rows, `prompts`
    replaces what a `teacher_model` is asked, `rewrite_check` can veto a rewrite, and `policy` ranks the rows.
    """

    def __init__(
        self,
        *positional: Any,
        teacher: TeacherFunction | None = None,
        policy: Policy | None = None,
        prompts: Prompts | None = None,
        rewrite_check: RewriteCheck | None = None,
        **keywords: Any,
    ) -> None:
        options = {name: keywords.pop(name) for name in list(keywords) if name not in _SFT_SIGNATURE.parameters}
        given = dict(_SFT_SIGNATURE.bind(self, *positional, **keywords).arguments)
        del given["self"]
        if given.get("train_dataset") is None:
            raise ValueError("`train_dataset` is required.")
        model = given["model"]
        name = model if isinstance(model, str) else model.config.name_or_path
        args = given["args"] = _sft_arguments(given.get("args"), name)
        self._engine = Engine(args, given["train_dataset"], options, teacher, policy, prompts, rewrite_check)
        given["train_dataset"] = self._engine.data.raw
        revision = (args.model_init_kwargs or {}).get("revision")
        processor = given.get("processing_class") or load_tokenizer(
            name, revision=revision, trust_remote_code=args.trust_remote_code
        )
        formatting = Formatting(processor, given.get("formatting_func"))
        given["processing_class"] = self._engine.data.checked_processor(formatting)
        self._engine.connect_teacher()
        super().__init__(**given)
        self._engine.attach(self, prepared_by_us=True)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        stock = super()._prepare_dataset

        def by_trl(rows: Any) -> Any:
            function = None if "input_ids" in preview(rows)[0] else formatting_func
            return stock(rows, processing_class, args, packing, function, dataset_name)

        formatting = Formatting(processing_class, formatting_func, self.chat_template)
        return self._engine.data.prepare(dataset, formatting, packing, by_trl)


def _sft_arguments(args: Any, model_name: str) -> Any:
    if args is None:
        return SRTConfig(f"{model_name.split('/')[-1]}-SRT")
    return args if isinstance(args, SFTConfig) else SFTConfig(**args.to_dict() | {"hub_token": args.hub_token})
