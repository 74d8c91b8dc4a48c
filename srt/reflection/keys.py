"""Which key a server may have, and keeping keys out of what is logged."""

import os
from urllib.parse import urlsplit

KEY_VARIABLE = "SRT_TEACHER_API_KEY"
_OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"


def is_openai(url: str) -> bool:
    """Whether this is OpenAI's own API, or one of its regions."""
    address = urlsplit(url)
    return address.scheme == "https" and f".{address.hostname}".endswith(".api.openai.com")


def key_variable_for(url: str) -> str:
    return _OPENAI_KEY_VARIABLE if is_openai(url) and not key_in(KEY_VARIABLE) else KEY_VARIABLE


def key_in(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def describe_error(error: BaseException) -> str:
    """Servers and libraries quote what they were sent, so the keys are taken out."""
    message = f"{type(error).__name__}: {error}"
    for key in filter(None, map(key_in, (KEY_VARIABLE, _OPENAI_KEY_VARIABLE))):
        message = message.replace(key, "***")
    return message[:500]
