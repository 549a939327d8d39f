"""Tool-call markup that a model made up: it looks as if a tool ran, and none did."""

import re

_TAGS = (
    "invoke|function_calls|function_results?|skill|str_replace_editor|tool_(?:call|use|result|response)s?|function(?==)"
)
OPENING = re.compile(rf"<((?:\w{{1,16}}:)?(?:{_TAGS}))(?=[\s=>/]|$)", re.IGNORECASE)
_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)


def without_code(text: str) -> str:
    """With blanks where it has code in backticks, so that all else keeps its place."""
    return _CODE.sub(lambda code: " " * len(code[0]), text)


def strip_invented(text: str, asked: str) -> tuple[str, list[str]]:
    """The text without such markup, and its tags. A tag in code, or one that the input uses too, is just a topic."""
    if not OPENING.search(text):
        return text, []
    prose = without_code(text)
    topics = {tag.lower() for tag in OPENING.findall(asked)}
    kept, tags, position = [], [], 0
    for opening in OPENING.finditer(prose):
        if opening.start() >= position and (tag := opening[1].lower()) not in topics:
            closing = re.compile(f"</{re.escape(tag)}>", re.IGNORECASE).search(prose, opening.end())
            kept.append(text[position : opening.start()])
            tags.append(tag)
            position = closing.end() if closing else len(text)
    return ("".join([*kept, text[position:]]).strip() if tags else text), [*dict.fromkeys(tags)]
