"""Real model families, from training to their first answer."""

import json

import pytest
import torch
from families import FAMILIES, save_family, template_path
from helpers import chats, command, lora, saved, tiny, tokenizer, toy_rows, trained, turns
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoProcessor, Gemma3ImageProcessorPil, Gemma3Processor

from srt.models import generate, has_unused_parameters, load_model, load_processor, load_tokenizer

IDS = torch.arange(4, 24)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def random_adapter(model):
    config = lora()
    config.init_lora_weights = False
    return get_peft_model(model, config)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_saves_loads_and_generates(family, tmp_path):
    if not template_path(family).exists():
        pytest.skip("this release of TRL doesn't have the template")
    base, adapter = save_family(family, tmp_path / "base"), str(tmp_path / "adapter")
    trainer = trained(
        chats(toy_rows(8)), base, load_processor(base), peft_config=lora(), output_dir=adapter, max_length=2048
    )
    trainer.save_model()
    assert has_unused_parameters(trainer.model) == ("vision_config" in FAMILIES[family].config)

    model, words = load_model(adapter), load_tokenizer(adapter)
    torch.testing.assert_close(logits(model), logits(trainer.model), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(model), logits(load_model(base)), atol=1e-3)
    assert words.convert_tokens_to_ids(FAMILIES[family].special_tokens[0]) in model.generation_config.eos_token_id
    prompt = words.apply_chat_template(turns("say more"), add_generation_prompt=True, return_dict=False)
    assert generate(model, words, [prompt], 4) == generate(trainer.model, words, [prompt], 4)


def test_an_adapter_of_the_language_model_alone_loads(tmp_path):
    adapted = random_adapter(AutoModelForCausalLM.from_pretrained(save_family("qwen3.5", tmp_path / "base")))
    adapted.save_pretrained(tmp_path / "adapter")
    assert not has_unused_parameters(adapted)
    torch.testing.assert_close(logits(load_model(str(tmp_path / "adapter"))), logits(adapted))


@pytest.mark.parametrize("other", [{"kind": "gpt2"}, {"num_hidden_layers": 1}], ids=str)
def test_an_adapter_of_other_layers_is_refused(other, tmp_path):
    random_adapter(tiny()).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": saved(tiny(**other), tmp_path / "base")})
    )
    with pytest.raises(ValueError, match="doesn't match the layers"):
        load_model(str(tmp_path))


def test_an_adapter_with_added_tokens_loads(untrained, tmp_path):
    model = load_model(untrained)
    model.resize_token_embeddings(576)
    adapted = random_adapter(model)
    adapted.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(load_model(str(tmp_path))), logits(adapted))


def test_loading_in_4_bits(untrained, tmp_path):
    random_adapter(load_model(untrained)).save_pretrained(tmp_path)
    assert load_model(str(tmp_path), device="cpu", load_in_4bit=True).is_loaded_in_4bit


def test_a_multimodal_model_is_trained_and_merged_with_its_processor(tmp_path):
    base, run = save_family("gemma3", tmp_path / "base"), tmp_path / "run"
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = load_tokenizer(base, extra_special_tokens=marks)
    Gemma3Processor(Gemma3ImageProcessorPil(), words, words.chat_template).save_pretrained(base)
    trained(chats(toy_rows(4)), base, load_processor(base), peft_config=lora(), output_dir=str(run)).save_model()
    command("merge", run, "--output", tmp_path / "merged")
    for folder in (run, tmp_path / "merged"):
        assert AutoProcessor.from_pretrained(folder).chat_template == words.chat_template
        assert isinstance(load_processor(str(folder)), Gemma3Processor)


def test_a_template_that_only_the_processor_has_is_found(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert load_tokenizer(saved(tiny(), tmp_path, tokenizer())).chat_template == "{{ messages }}"


@pytest.mark.parametrize("has_bf16, expected", [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_computes_in_bf16_only_where_that_is_native(has_bf16, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    folder = saved(tiny().bfloat16(), tmp_path)
    assert load_model(folder, device="cpu").dtype == expected
    assert load_model(folder, "bfloat16", device="cpu").dtype == torch.bfloat16
    assert load_model(folder, device="cpu", dequantize=True).dtype == torch.bfloat16
