"""`SFTTrainer`, curating its data as it trains."""

import copy
import inspect
from typing import Any

from trl import SFTConfig, SFTTrainer

from srt.config import SRTConfig
from srt.data.files import load_data, preview
from srt.data.forms import Pair
from srt.data.survey import check_usable, sample_rows
from srt.models import load_tokenizer
from srt.reflection.prompts import Prompts
from srt.reflection.protocol import RewriteCheck, TeacherFunction
from srt.selection.policies import Policy
from srt.training.engine import Engine
from srt.training.prepare import numbered, tokenized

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
        given["train_dataset"] = self._engine.raw
        given["processing_class"] = self._checked_tokenizer(given, name)
        self._engine.connect_teacher()
        super().__init__(**given)
        self._engine.attach(self, prepared_by_us=True)

    def _checked_tokenizer(self, given: dict[str, Any], name: str) -> Any:
        """Try the data on the tokenizer, before the model is loaded."""
        args, data = given["args"], given["train_dataset"]
        revision = (args.model_init_kwargs or {}).get("revision")
        processor = given.get("processing_class") or load_tokenizer(
            name, revision=revision, trust_remote_code=args.trust_remote_code
        )
        encoder = self._engine.encoder(data, getattr(processor, "tokenizer", processor), given.get("formatting_func"))
        renderer = encoder.renderer
        if args.chat_template_path:  # TRL is about to replace the template
            if renderer.is_plain and type(renderer.schema.form) is Pair:
                raise ValueError("`chat_template_path` applies to conversations. Convert the rows to `messages` first.")
            return processor
        check_usable(sample_rows(data, encoder))
        if renderer.is_plain:  # it is saved with the model, which then gets its prompts in the form it was trained on
            processor = copy.deepcopy(renderer.tokenizer)
            processor.chat_template = renderer.chat_template
        return processor

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        rest = (processing_class, args, packing, formatting_func, dataset_name)
        dataset = load_data(dataset, self._engine.options)
        if "input_ids" in preview(dataset)[0]:
            return super()._prepare_dataset(numbered(dataset), *rest)
        try:
            encoder = self._engine.encoder(dataset, self._tokenizer, formatting_func, self.chat_template)
        except ValueError:  # an evaluation set needs no instruction and answer
            return super()._prepare_dataset(dataset, *rest)
        with args.main_process_first():
            dataset = tokenized(dataset, encoder, None if packing else args.max_length, args.dataset_num_proc)
        if packing:
            return super()._prepare_dataset(dataset, processing_class, args, packing, None, dataset_name)
        return dataset.shuffle(seed=args.seed) if args.shuffle_dataset else dataset


def _sft_arguments(args: Any, model_name: str) -> Any:
    if args is None:
        return SRTConfig(f"{model_name.split('/')[-1]}-SRT")
    return args if isinstance(args, SFTConfig) else SFTConfig(**args.to_dict() | {"hub_token": args.hub_token})
