"""Reading a chat model's reply."""

import re

from srt.reflection.protocol import Phase, Request, Rewrite, Verdict

GRADES = WRONG, WEAK, GOOD = "wrong", "weak", "good"  # a teacher's words for the old answer

_END = re.compile(r"[*_]*\[[*_ ]*end(?: of [\w ]+)?[*_ ]*\][*_]*", re.IGNORECASE)
# Teachers imitate the prompt's own tags, and may repeat the row's other side within them.
_FRAME = re.compile(r"</?(?:better[_ ]|new[_ ])?(?:answer|instruction|end)>", re.IGNORECASE)
_REPEATED_INSTRUCTION = re.compile(r"<instruction>.*?(?:</instruction>|(?=<answer>)|\Z)", re.DOTALL)
_ADDED_ANSWER = re.compile(r"<(?:new[_ ])?answer>.*", re.IGNORECASE | re.DOTALL)
_REASONING = re.compile(r"\A\s*(?:<(think|thinking|reasoning)>.*?(?:</\1>|\Z)|(?:(?!<think>).)*?</think>)", re.DOTALL)
_INSTRUCTION_TAG = r"(?:new|better|improved|revised) instruction"
_ANSWER_TAG = r"(?:new|better|improved|revised) (?:answer|response)"
_GRADE = re.compile(
    r"""(?:\[[*_ ]*verdict[*_: ]*\]|^[ \t#*_]*verdict[*_]*:)[\s*_:"']*(wrong|incorrect|weak|good)\b(?!, weak| or )""",
    re.IGNORECASE | re.MULTILINE,
)
_PLEASANTRY = r"""
    (?:please\ )?(?:let\ me\ know\ if\ (?:you(?:\ (?:need|want|have\ any|would\ like)|['’]d\ like)|there|I\ can|this)
    | (?:I\ )?hope\ (?:this|that)\ helps
    | (?:feel\ free|don['’]t\ hesitate)\ to\ (?:ask|let\ me\ know))
    | if\ you\ (?:have\ any|need)\ [^.!?\n]*(?:let\ me\ know|(?:feel\ free|hesitate)\ to\ ask|just\ ask)
    | would\ you\ like\ me\ to
    | is\ there\ anything\ else\ (?:I\ can|you)
"""
# Whole sentences at the very end, with any rule above them and any emoji after.
_SIGN_OFF = re.compile(
    rf"(?:(?<=[.!?])\ |\n(?:-{{3,}}\s*\n)?)(?:(?:{_PLEASANTRY})[^.!?\n]*[.!?]*[^\w\"'`)\]}}]*)+\Z",
    re.IGNORECASE | re.VERBOSE,
)


def without_reasoning(reply: str) -> str:
    return _REASONING.sub("", reply, count=1)


def first_section(text: str) -> tuple[str, str]:
    """What a model said before it ran on into another part of the reply, and the rest."""
    marks = rf"{_FRAME.pattern}|{_END.pattern}|\[?(?:{_INSTRUCTION_TAG}|{_ANSWER_TAG})[\]:]"
    first, *rest = [each.strip() for each in re.split(marks, text, flags=re.IGNORECASE) if each.strip()] or [""]
    return first, "".join(rest)


def read_reply(reply: str, request: Request) -> Rewrite | Verdict:
    """The rewrite in a reply, or why there is none."""
    rewrite, grade = read_rewrite(reply, request), _grade(reply, request)
    if grade == GOOD and (rewrite is None or request.reason == "suspect"):
        return Verdict.DECLINED
    return rewrite or Verdict.MALFORMED


def read_rewrite(reply: str, request: Request) -> Rewrite | None:
    """None if the reply doesn't mark its parts: a critique must never pass for an answer."""
    says_wrong = _grade(reply, request) == WRONG
    reply, visible = _searchable(reply, request)

    def section(start: int, stop: int, other_side: re.Pattern[str]) -> str:
        # A verdict that follows the answer is no part of it.
        stop = next((match.start() for match in _late_grades(visible, start, stop)), stop)
        ends = [match.start() for match in _END.finditer(visible, start, stop)]
        text = reply[start : ends[-1] if ends else stop].strip()
        is_framed = _FRAME.search(request.instruction + request.response)
        return text if is_framed else _FRAME.sub("", other_side.sub("", text)).strip()

    answers = _openings(_ANSWER_TAG, visible)
    if not answers or not (response := section(answers[-1].end(), len(reply), _REPEATED_INSTRUCTION)):
        return None
    response = _without_sign_off(response, request)
    if request.phase == Phase.RESPONSE:
        return Rewrite(response, corrects=says_wrong and response != request.response.strip())
    instructions = _openings(_INSTRUCTION_TAG, visible[: answers[-1].start()])
    if not instructions:
        return None
    start = instructions[-1].end()
    heading = re.search(_heading(_ANSWER_TAG), visible[start : answers[-1].start()])
    instruction = section(start, start + heading.start() if heading else answers[-1].start(), _ADDED_ANSWER)
    return Rewrite(response, instruction) if instruction else None


def _searchable(reply: str, request: Request) -> tuple[str, str]:
    """The reply proper, and a copy with the row's own text blanked, so that quoting the row marks nothing."""
    visible = reply = without_reasoning(reply).replace("\r\n", "\n")
    for quoted in (request.instruction.strip(), request.response.strip()):
        if re.search(f"{_END.pattern}|{_INSTRUCTION_TAG}|{_ANSWER_TAG}", quoted, re.IGNORECASE) or _GRADE.search(
            quoted
        ):
            visible = visible.replace(quoted, "\0" * len(quoted))
    return reply, visible


def _grade(reply: str, request: Request) -> str | None:
    """The teacher's word for the old answer: its last before the new answer, or else one that is tagged after it."""
    _, visible = _searchable(reply, request)
    answers = _openings(_ANSWER_TAG, visible)
    start = answers[-1].start() if answers else len(visible)
    found = list(_GRADE.finditer(visible, 0, start)) or _late_grades(visible, start, len(visible))
    return found[-1][1].lower().replace("incorrect", WRONG) if found else None


def _late_grades(text: str, start: int, stop: int) -> list[re.Match[str]]:
    """Only the tag counts here, since an answer may well have a heading of that name."""
    return [match for match in _GRADE.finditer(text, start, stop) if match[0].startswith("[")]


def _without_sign_off(response: str, request: Request) -> str:
    """A teacher's closing words to us are no part of its answer, unless the row has such words itself."""
    if re.search(_PLEASANTRY, f"{request.instruction}\n{request.response}", re.IGNORECASE | re.VERBOSE):
        return response
    return _SIGN_OFF.sub("", response).rstrip()


def _heading(name: str) -> str:
    return rf"(?im)^[ \t#*_]*(?:\d[.)])?[ \t*_]*{name}[*_]*(?::[*_]*|[ \t]*$)"


def _openings(name: str, text: str) -> list[re.Match[str]]:
    """Tags that start a line, or else tags anywhere, or else headings."""
    tag = rf"[*_]*\[[*_ ]*{name}[*_: ]*\][*_]*:?(?:\*\*(?=\s))?"
    patterns = (rf"(?im)^[ \t#]*(?:\d[.)])?[ \t]*{tag}", rf"(?i){tag}", _heading(name))
    return next(filter(None, (list(re.finditer(pattern, text)) for pattern in patterns)), [])
