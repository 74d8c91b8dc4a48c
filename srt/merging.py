"""A run's adapter folded into its base model, which plain transformers can then load."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import ModelCard
from transformers import PreTrainedModel, ProcessorMixin

from srt.data.template import plain_template
from srt.models import adapter_config, fold_adapter, load_model, load_processor, load_tokenizer, stop_tokens
from srt.reporting.folder import read_versioned, write_json

FORMAT_VERSION = 1
_MANIFEST = "srt_merge.json"  # what a merge wrote, and so may replace
_CARD = "README.md"


def merge(run: str, output: Path, dtype: str = "auto") -> None:
    """Write the model, its tokenizer, its chat template and its stop tokens to `output`."""
    _replaceable_files(output)  # refuse before the model is waited for
    tokenizer = load_tokenizer(run)
    tokenizer.chat_template = tokenizer.chat_template or plain_template(tokenizer)  # as `srt generate` prompts it
    model = _merged(run, dtype)
    generation = model.generation_config
    generation.eos_token_id = stop_tokens(model, tokenizer)
    if not generation.do_sample:  # where it is unset, `pipeline` samples
        generation.update(do_sample=False, temperature=None, top_p=None, top_k=None, min_p=None)

    output.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".merging-", dir=output.parent) as scratch:
        staged = Path(scratch)
        try:
            model.save_pretrained(staged)
        except NotImplementedError:  # transformers 5.17 tries to write unpacked weights in their packed layout
            model.save_pretrained(staged, save_original_format=False)
        adapter = adapter_config(run)
        processor = load_processor(str(adapter.base_model_name_or_path) if adapter else run)
        if isinstance(processor, ProcessorMixin):  # servers won't load a multimodal model without it
            processor.chat_template = tokenizer.chat_template
            processor.save_pretrained(staged)
        tokenizer.save_pretrained(staged)
        _copy_card(Path(run), staged)
        _publish(staged, output)


def _merged(run: str, dtype: str) -> PreTrainedModel:
    """On the CPU, where a model that only fitted the GPU in 4 bits has room."""
    model = fold_adapter(load_model(run, dtype, device="cpu", dequantize=True))
    embedding, head = (
        part.get_parameter("weight") for part in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    if not torch.equal(embedding, head):
        # Loading would tie a head that was trained apart back to the embedding.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def _copy_card(run: Path, folder: Path) -> None:
    if (run / _CARD).is_file():
        card = ModelCard.load(run / _CARD)
        card.data["library_name"] = "transformers"
        tags = card.data.get("tags") or []
        card.data["tags"] = [tag for tag in tags if tag not in ("lora", "peft") and ":adapter:" not in tag]
        card.save(folder / _CARD)


def _publish(staged: Path, output: Path) -> None:
    files = _stamps(staged)
    for path in _replaceable_files(output):
        path.unlink()
    # The manifest goes first, so that an interrupted merge can be run again.
    write_json(output / _MANIFEST, {"format_version": FORMAT_VERSION, "files": files})
    for name in files:
        (output / name).parent.mkdir(exist_ok=True)
        (staged / name).replace(output / name)


def _replaceable_files(output: Path) -> list[Path]:
    """The files in `output`, provided that each is as an earlier merge left it."""
    if output.exists() and not output.is_dir():
        raise FileExistsError(f"{output} is a file. Name a new or empty folder with --output.")
    manifest = output / _MANIFEST
    written = read_versioned(manifest, FORMAT_VERSION)["files"] if manifest.exists() else {}
    present = _stamps(output)
    if foreign := [name for name, stamp in present.items() if written.get(name) != stamp]:
        raise FileExistsError(
            f"{output} holds {foreign[0]}, which `srt merge` didn't write or which has changed since. "
            "Name a new or empty folder with --output."
        )
    return [output / name for name in present]


def _stamps(folder: Path) -> dict[str, list[int]]:
    """Each file's size and the time of its last change."""
    files = [path for path in sorted(folder.rglob("*")) if not path.is_dir() and path != folder / _MANIFEST]
    return {path.relative_to(folder).as_posix(): [path.lstat().st_size, path.lstat().st_mtime_ns] for path in files}
