"""The first words of questions, and where they end. The target writes the rest of each, and answers it."""

import random
import re
from typing import Any, NamedTuple

# fmt: off
SYSTEM_MESSAGES = [
    "You are a helpful assistant.", "You are a senior software engineer. Give working code.", "Be concise.",
    "You are a patient tutor. Explain your reasoning step by step.",
]

_TOPICS = [
    "ancient history", "modern history", "economics", "personal finance", "physics", "chemistry", "biology",
    "medicine", "astronomy", "the climate", "geography", "travel", "cooking", "music", "film", "literature",
    "philosophy", "ethics", "law", "politics", "psychology", "education", "sport", "gardening", "marketing",
    "job interviews", "small businesses", "machine learning", "statistics", "computer networks", "databases",
    "security", "engineering", "architecture", "art", "languages", "family life", "health", "games",
    "animals",
]
_PEOPLE = [
    "Aisha", "Bruno", "Chen", "Daniel", "Emma", "Fatima", "George", "Hannah", "Ivan", "Julia", "Kofi",
    "Laura", "Mark", "Nina", "Omar", "Priya", "Robert", "Sarah", "Tariq", "Wendy", "A baker", "A teacher",
    "A shop", "A school", "A factory", "A family",
]
_LANGUAGES = ["Python"] * 7 + ["JavaScript", "TypeScript", "C++", "C", "Java", "Rust", "Go", "Bash"]
_VERBS = [
    "count", "find", "is", "has", "get", "sort", "remove", "merge", "parse", "sum", "max", "longest",
    "reverse", "filter", "check", "make", "split", "encode", "next", "unique",
]

_CHAT = [
    "", "", "", "What", "Why", "How", "Which", "Who", "Is it true that", "Could you", "Please", "Help me",
    "I am trying to", "My friend says", "Hello!", "What is the difference between", "Explain how", "Describe",
    "In {topic}, what", "In {topic}, how", "I have a question about {topic}.", "I am studying {topic}, and",
    "Give {number} tips on", "List {number}", "Discuss", "Write an essay on {topic} that", "Draft a letter",
    "Draft an email", "Write a story in which", "Write a poem", "Compose a", "Plan a", "Act as a",
    "Pretend to be", "Suppose that", "Here is a riddle:", 'Summarize this text on {topic}:\n\n"',
    'Improve this paragraph:\n\n"', 'Extract the key facts as JSON:\n\n"', "Make a table that compares",
    'Translate into English: "',
]
_CODE = [
    "Write a {language} function that", "Write a {language} function to", "Write a {language} program that",
    "In {language}, how do I", "Implement", "Using {language}, implement",
    "Design a class in {language} that", "Write unit tests for this function:\n\n```python\ndef {verb}_",
    "Write an SQL query that", "Why does this {language} code fail?\n\n```",
    "Explain this {language} code:\n\n```", "Refactor this code:\n\n```python\n",
    "Finish this function:\n\n```python\ndef {verb}_", "Complete the code below.\n\n```python\ndef {verb}_",
    "Fill in the body:\n\n```python\ndef {verb}", "You are given an array of", "Given a string",
    "Build a web page that", "I get this error:",
]
_ARITHMETIC = [
    "{person} has {number}", "{person} buys {number}", "{person} sells", "{person} spends ${number}",
    "{person} needs {number}", "{person} makes {number}", "Every day, {person}", "{person} and {person}",
    "A word problem: {person}", "Solve this step by step: {person}", "What is {number}% of", "Solve for x:",
    "How many", "Compute", "Simplify", "Prove that", "What is the probability that", "A rectangle",
]
_OTHER_LANGUAGES = [
    "¿Cómo", "¿Por qué", "Escribe un", "Pourquoi", "Comment", "Écris une fonction qui", "Was ist",
    "Erkläre mir,", "Schreibe eine", "Qual é", "Como posso", "Spiegami", "Почему", "Напиши", "Объясни,",
    "请解释", "如何", "为什么", "写一个", "次の質問に答えてください。", "なぜ", "어떻게", "ما هي",
    "मुझे बताइए कि",
]
# A tool's name, its description, its parameters, and the openers of questions that call for it.
_TOOLS = [
    ("get_weather", "Get the forecast for a city", ["city", "date"],
     ["What is the weather in", "Will it rain in"]),
    ("web_search", "Search the web", ["query"], ["Search for", "Look up the latest news on {topic}"]),
    ("read_file", "Read a text file", ["path"], ["Show me the file", "What does src/"]),
    ("write_file", "Write a text file", ["path", "content"],
     ["Create a {language} file that", "Save a note on"]),
    ("run_command", "Run a shell command", ["command"], ["Run a command to", "Check which"]),
    ("send_email", "Send an email", ["to", "subject", "body"],
     ["Email {person} to say", "Tell {person} that"]),
]
# fmt: on

_KINDS = {"chat": 40, "code": 25, "arithmetic": 20, "other languages": 8, "tools": 7}
_OPENERS = {"chat": _CHAT, "code": _CODE, "arithmetic": _ARITHMETIC, "other languages": _OTHER_LANGUAGES}

_FENCE = "```"
_PARAGRAPH_END = re.compile(r"(?<=[^\s:：])[ \t]*\n\n(?!\s*```)")  # noqa: RUF001
_SENTENCE_END = re.compile(r"[.!?](?=\s)|[。！？]")  # noqa: RUF001


class Opener(NamedTuple):
    text: str
    tools: tuple[int, ...] = ()
    """Which of the built-in tools the chat offers."""


def draw_opener(choice: random.Random, with_tools: bool) -> Opener:
    kinds = [kind for kind in _KINDS if with_tools or kind != "tools"]
    (kind,) = choice.choices(kinds, [_KINDS[kind] for kind in kinds])
    tools = tuple(choice.sample(range(len(_TOOLS)), 2)) if kind == "tools" else ()
    pattern = choice.choice(_TOOLS[choice.choice(tools)][3] if tools else _OPENERS[kind])
    while "{" in pattern:  # One at a time, so that two people differ.
        start, _, rest = pattern.partition("{")
        name, _, end = rest.partition("}")
        fillers = {"topic": _TOPICS, "person": _PEOPLE, "language": _LANGUAGES, "verb": _VERBS}
        number = choice.randint(2, choice.choice([10, 30, 200]))
        pattern = start + (str(number) if name == "number" else choice.choice(fillers[name])) + end
    return Opener(pattern, tools)


def end_question(opening: str, written: str) -> str:
    """The question in a user's turn that the target has not ended, since it began to answer there.

    A model that was tuned only on the assistant's turns nearly always does that. The question is then the
    first paragraph, with any code or list that it introduces. Failing that, it is the whole lines of code or
    the whole sentences, since the answer would otherwise just finish the last one.
    """
    text = opening + written
    for end in _PARAGRAPH_END.finditer(text, len(opening)):
        if text.count(_FENCE, 0, end.start()) % 2 == 0:
            return text[: end.start()]
    if text.count(_FENCE) % 2:
        text = (opening + (written.rpartition("\n")[0] or written)).rstrip()
        return f"{text}\n{_FENCE}" if text.count(_FENCE) % 2 else text
    return text[: max((end.end() for end in _SENTENCE_END.finditer(text, len(opening))), default=len(text))]


def tool_definition(place: int) -> dict[str, Any]:
    name, description, parameters, _ = _TOOLS[place]
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": parameters}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}
