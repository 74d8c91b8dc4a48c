import math
import random

import pytest
import torch
from helpers import CHATML, DATA, PROMPT, lora, needs_data, read_lines, tiny, tokenizer, toy_rows, turns, weights
from peft import get_peft_model

import srt
from srt.kernels.tree import Query, TokenTree
from srt.scoring.scores import REVERSE_REQUEST
from srt.scoring.student import Student

LOSSES = ("loss_response", "loss_response_alone", "loss_instruction", "loss_instruction_alone")
SHAPES = {
    "llama": {},
    "gpt2": {},
    "qwen2": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "head_dim": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
}


def plain_loss(model, context, target):
    with torch.no_grad():
        logits = model.eval()(torch.tensor([context + target])).logits[0, len(context) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(target)).item()


def plain_losses(model, words, row):
    x, y, request = words([row["instruction"], row["output"], REVERSE_REQUEST], add_special_tokens=False)["input_ids"]
    start = [words.eos_token_id if words.bos_token_id is None else words.bos_token_id]
    prompt = words(PROMPT.format(row["instruction"]))["input_ids"]
    return [plain_loss(model, *pair) for pair in ((prompt, y), (start, y), (start + y + request, x), (start, x))]


@pytest.mark.parametrize("budget", [16, None])
@pytest.mark.parametrize("kind", SHAPES)
def test_losses_match_one_row_at_a_time(kind, budget):
    model, words = tiny(kind, initializer_range=0.2, **SHAPES[kind]), tokenizer(bos=kind != "qwen2")
    if kind == "gemma2":
        model.set_attn_implementation("eager")  # sdpa leaves the soft cap out
    rows = [*toy_rows(7), {"instruction": "ant", "output": "A"}]
    for row in srt.score(model, rows, words, scoring_token_budget=budget):
        expected = plain_losses(model, words, row)
        assert [row[name] for name in LOSSES] == pytest.approx(expected, abs=1e-4)
        assert row["ifd"] == pytest.approx(math.exp(expected[0] - expected[1]), rel=1e-3)
        assert row["rifd"] == pytest.approx(math.exp(expected[2] - expected[3]), rel=1e-3)
    assert Student(model).packs == (kind not in ("lfm2", "bloom"))


def test_an_adapter_is_scored_as_it_runs():
    config = lora()
    config.init_lora_weights = False
    model, words = get_peft_model(tiny(), config), tokenizer()
    for row in srt.score(model, toy_rows(3), words):
        assert [row[name] for name in LOSSES] == pytest.approx(plain_losses(model, words, row), abs=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_any_batch_of_overlapping_queries_matches_each_alone(seed):
    rng, model = random.Random(seed), tiny("mistral", sliding_window=40, initializer_range=0.2)
    texts = [(5,)]
    for _ in range(12):
        stem = rng.choice(texts)
        texts.append(stem[: rng.randint(1, len(stem))] + tuple(rng.choices(range(4, 8), k=rng.randint(1, 90))))
    queries = [Query.of(text[:cut], text[cut:]) for text in texts[1:] for cut in [rng.randrange(1, len(text))]]
    losses = Student(model, rng.choice([1, 100, 5000])).losses(queries)
    for query in queries:
        cut = query.spans[0][0]
        expected = plain_loss(model, list(query.ids[:cut]), list(query.ids[cut:]))
        assert losses[query].mean() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_short_rows_and_a_long_one_share_a_pass(kind):
    rng, model = random.Random(0), tiny(kind, initializer_range=0.2, max_position_embeddings=1024, **SHAPES[kind])
    model.set_attn_implementation("eager")
    texts = [rng.choices(range(4, 60), k=length) for length in (700, *range(5, 45))]
    queries = [Query.of(tuple(text[:2]), tuple(text[2:])) for text in texts]
    assert max(len(band.keys) for band in TokenTree.build(queries, model.device).bands) > 1
    losses = Student(model).losses(queries)
    expected = [plain_loss(model, text[:2], text[2:]) for text in texts]
    assert [losses[query].mean() for query in queries] == pytest.approx(expected, abs=1e-4)


def test_every_assistant_turn_is_scored_given_its_history():
    model, words = tiny(initializer_range=0.2), tokenizer(chat_template=CHATML)
    messages = turns("red fox", "A red fox", "blue owl", "A blue owl lives")
    (row,) = srt.score(model, [{"messages": messages}], words)
    total = count = 0
    for place in (1, 3):
        context = words.apply_chat_template(messages[:place], add_generation_prompt=True, return_dict=False)
        answer = words(messages[place]["content"], add_special_tokens=False)["input_ids"]
        total, count = total + plain_loss(model, context, answer) * len(answer), count + len(answer)
    assert (row["loss_response"], row["response_tokens"]) == (pytest.approx(total / count, abs=1e-4), count)


@needs_data
def test_gpt2_reproduces_published_perplexities():
    published = read_lines(DATA / "alpaca_gpt2_scores.jsonl")[:24]
    rows = [
        {
            "prompt": "".join(f"{part}\n" for part in (row["instruction"], row["input"]) if part),
            "completion": row["output"],
        }
        for row in published
    ]
    scored = srt.score("openai-community/gpt2", rows, dtype="float32", ifd_only=True)
    ours = [math.exp(loss) for loss in scored["loss_response"]]
    assert ours == pytest.approx([row["ppl_A_condition"] for row in published], rel=1e-3)


def test_scoring_leaves_weights_modes_and_random_state_alone():
    model = get_peft_model(tiny(attention_dropout=0.5), lora(0.5)).train()
    model.get_input_embeddings().eval()
    before = weights(model), [module.training for module in model.modules()], torch.get_rng_state()
    first, second = (list(srt.score(model, toy_rows(4), tokenizer())["ifd"]) for _ in range(2))
    assert first == second
    assert torch.equal(before[0], weights(model)) and torch.equal(before[2], torch.get_rng_state())
    assert before[1] == [module.training for module in model.modules()]


def test_odd_rows_get_a_score_or_a_reason():
    cases = [
        ("red fox", "A", "ok"),
        ("red fox", "", "empty_response"),
        ("red fox", None, "empty_response"),
        (" ", "A fox", "empty_instruction"),
        ("red fox", "a fox " * 900, "ok"),
        ("red fox " * 900, "A fox", "response_truncated"),
        ("red fox", "x" * 1_000_001, "too_large"),
    ]
    scored = srt.score(tiny(), [{"instruction": x, "output": y} for x, y, _ in cases], tokenizer())
    assert list(scored["status"]) == [status for *_, status in cases]
    assert [ifd is None for ifd in scored["ifd"]] == [status != "ok" for *_, status in cases]
    assert scored[4]["truncated"] and not scored[0]["truncated"]


def test_a_non_finite_loss_spoils_only_its_own_row():
    model, words = tiny(), tokenizer()
    model.get_input_embeddings().weight.data[words.convert_tokens_to_ids("Z")] = math.nan
    scored = srt.score(model, [*toy_rows(3), {"instruction": "red fox", "output": "Z fox"}], words)
    assert list(scored["status"]) == ["ok"] * 3 + ["non_finite_loss"]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_running_out_of_memory_shrinks_the_passes(error):
    model, rows = tiny(), toy_rows(20)
    expected = list(srt.score(model, rows, tokenizer())["ifd"])

    def run_out(_, inputs):
        if inputs[0].numel() > 100:
            raise error

    model.get_input_embeddings().register_forward_pre_hook(run_out)
    assert list(srt.score(model, rows, tokenizer())["ifd"]) == pytest.approx(expected, rel=1e-4)


def test_a_users_column_is_never_overwritten():
    rows = [row | {"status": "mine"} for row in toy_rows(2)]
    with pytest.raises(ValueError, match="column_prefix"):
        srt.score("no/such-model", rows)
    (row, _) = srt.score(tiny(), rows, tokenizer(), column_prefix="srt_")
    assert (row["status"], row["srt_status"]) == ("mine", "ok")
