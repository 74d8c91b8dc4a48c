"""The plain template, for rows that have no chat form and for tokenizers that have no chat template."""

from transformers import PreTrainedTokenizerBase

_TURNS = (
    "{% if tools %}{{ '### Tools:\\n' + (tools | tojson) + '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{% if not loop.first %}{{ '\\n\\n' }}{% endif %}"
    "{% if message.role == 'assistant' %}"
    "{{ '### Response:\\n' }}"
    "{% generation %}"
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message.content or '' }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}"
    "{% endgeneration %}"
    "{% else %}"
    "{{ '### ' + ('Instruction' if message.role == 'user' else message.role | capitalize) + ':\\n' + message.content }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\n### Response:\\n' }}{% endif %}"
)


def plain_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """A chat template, which starts with BOS where the tokenizer starts plain text with it."""
    adds_bos = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return ("{{ bos_token }}" if adds_bos else "") + _TURNS
