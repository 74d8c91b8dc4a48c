"""Whether a rewrite may replace its row."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from srt.reflection.protocol import Request, Rewrite, Verdict

_REASONING_TAG = re.compile(r"</?(?:think|thinking|reasoning|answer|tool_call)>")
_SAME_SCRIPT = {"HIRAGANA": "CJK", "KATAKANA": "CJK"}


def form_fault(request: Request, rewrite: Rewrite, special_tokens: Sequence[str]) -> Verdict | None:
    new = rewrite.response + (rewrite.instruction or "")
    old = request.response + request.instruction
    # The old answer may be junk in another language, and a translation's answer is in one on purpose.
    scripts = {_script(request.instruction), _script(request.response), None}
    faults = {
        Verdict.SPECIAL_TOKEN: any(token in new and token not in old for token in special_tokens),
        Verdict.CHANGED_LANGUAGE: _script(rewrite.response) not in scripts
        or _script(rewrite.instruction or "") not in scripts,
        Verdict.INVALID_JSON: _is_json(request.response) and not _is_json(rewrite.response),
        Verdict.CHANGED_TAGS: set(_REASONING_TAG.findall(request.response))
        != set(_REASONING_TAG.findall(rewrite.response)),
    }
    return next((fault for fault, applies in faults.items() if applies), None)


def _script(text: str) -> str | None:
    names = (unicodedata.name(character, "").partition(" ")[0] for character in text[:2000] if character.isalpha())
    counts = Counter(_SAME_SCRIPT.get(name, name) for name in names)
    counts["LATIN"] //= 4  # text in any script quotes names and code in this one
    return next((script for script, count in counts.most_common(1) if count > 1), None)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False
