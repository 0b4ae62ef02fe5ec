"""Making a chat of a row in any of the usual shapes, and finding its answers in the template."""

import json
from os.path import commonprefix
from typing import Any

Messages = list[dict[str, Any]]
Spans = list[tuple[int, int]]

# A row's first key of each kind is read. Add your own here.
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "problem", "input")
ANSWERS = ("completion", "output", "response", "answer", "solution")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation"], "tool"),
}


def take(record: dict[str, Any], *keys: str) -> Any:
    """Remove and return the value of the first of these keys that the record has."""
    return next((record.pop(key) for key in keys if key in record), None)


def parsed(value: Any) -> Any:
    """Return a list or an object, which some files hold as JSON in a string."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError(f"{value[:40]!r} must be JSON") from None


def text_of(content: Any) -> str:
    """Return the text of a message's content, which may be null or a list of parts."""
    if isinstance(content, list):
        return "".join(text_of(part) for part in content)
    if isinstance(content, dict):
        if not isinstance(content.get("text"), str):
            kind = content.get("type", list(content))
            raise ValueError(f"it has a part of type {kind!r}, and only text can be trained on")
        return content["text"]
    return "" if content is None else str(content)


def message_of(given: Any) -> dict[str, Any]:
    """Return a message of OpenAI's or ShareGPT's form as chat templates expect it."""
    if not isinstance(given, dict) or not {"role", "from"} & {key.strip().lower() for key in given}:
        raise ValueError('each message must be an object with "role" and "content"')
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role = str(take(message, "role", "from")).strip().lower()
    if role not in ROLES:
        raise ValueError(f"a message has the role {role!r}, which is none of {', '.join(ROLES)}")
    content = take(message, "content", "value")
    calls = take(message, "tool_calls", "function_call")
    if content is None and not calls:
        raise ValueError('a message has no "content"')
    if role == "function_call":
        content, calls = None, content
    if calls := parsed(calls):
        message["tool_calls"] = []
        for call in calls if isinstance(calls, list) else [calls]:
            if "function" not in call:
                call = {"type": "function", "function": call}
            arguments = parsed(call["function"].get("arguments")) or {}
            function = call["function"] | {"arguments": arguments}
            message["tool_calls"].append(call | {"function": function})
    weight = take(message, "weight", "train", "training", "loss")
    if weight not in (None, 0, 1):
        raise ValueError(f'"weight" must be 0 or 1, and is {weight!r}')
    return message | {"role": ROLES[role], "content": text_of(content), "weight": weight != 0}


def turns_of(value: Any, role: str) -> Messages:
    """Return messages as a list, or else one message of this role with the value as its text."""
    if not isinstance(value, list | dict):
        value = [] if value is None else {"role": role, "content": value}
    return [message_of(each) for each in (value if isinstance(value, list) else [value])]


def chat_of(record: dict[str, Any], answers: tuple[str, ...] = ANSWERS) -> Messages:
    """Return the record's chat, and remove the keys that were read. A prompt has the weight 0."""
    keys = list(record)
    if any(record.get(key) for key in ("image", "images", "audio", "audios", "video", "videos")):
        raise ValueError("it has an image, audio or video, and only text can be trained on")
    chat = turns_of(parsed(take(record, *CHATS)), "user")
    if not chat:
        for question, answer in parsed(record.pop("history", None)) or []:
            chat += turns_of(question, "user") + turns_of(answer, "assistant")
        prompt = take(record, *PROMPTS)
        if isinstance(prompt, str) and (more := text_of(take(record, "input", "context"))):
            prompt = f"{prompt}\n\n{more}"
        chat += [message | {"weight": 0} for message in turns_of(prompt, "user")]
    is_answered = chat and chat[-1]["role"] == "assistant" and chat[-1]["weight"]
    if not is_answered or answers != ANSWERS:
        answer = turns_of(take(record, *answers), "assistant")
        repeats_prompt = answer and answer[0]["role"] != "assistant"
        chat = answer if repeats_prompt else chat + answer
    if not any(message["role"] == "user" for message in chat):
        raise ValueError(f"it has no user's message. It has the keys {keys}: see {CHATS + PROMPTS}")
    if chat[0]["role"] != "system":
        chat = turns_of(take(record, "system", "system_prompt") or None, "system") + chat
    return chat


def shared_length(*texts: str) -> int:
    """Return how many characters the texts share at their start."""
    return len(commonprefix(texts))  # noqa: RUF071


class Template:
    """The tokenizer's chat template, with one record's tools and options."""

    def __init__(self, tokenizer: Any, record: dict[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise ValueError("the model has no chat template. Give one with --data.chat_template")
        self.tokenizer = tokenizer
        self.options = parsed(record.pop("chat_template_kwargs", None)) or {}
        self.tools = [
            tool if "function" in tool else {"type": "function", "function": tool}
            for tool in parsed(take(record, "tools", "functions")) or []
        ]

    def __call__(self, chat: Messages, **options: Any) -> str:
        """Return the chat in the model's own format."""
        options = {"tools": self.tools or None} | self.options | options
        return self.tokenizer.apply_chat_template(chat, tokenize=False, **options)

    def checked(self, chat: Messages, **options: Any) -> str:
        """Return the same, but raise an error if a part of the chat has no effect on the text."""
        text, ignored = self(chat, **options), []
        if self.tools and self(chat, tools=None, **options) == text:
            ignored.append("tools")
        if any("tool_calls" in message for message in chat):
            if self([message | {"tool_calls": None} for message in chat], **options) == text:
                ignored.append("tool calls")
        for role in ("system", "tool"):
            changed = [
                m | {"content": m["content"] + "?"} if m["role"] == role else m for m in chat
            ]
            if changed != chat and self(changed, **options) == text:
                ignored.append(f"{role} messages")
        if ignored:
            raise ValueError(
                f"the model's chat template ignores its {' and '.join(ignored)}. "
                "Give one that writes them, such as --data.chat_template=tools.jinja"
            )
        return text

    def answers(self, chat: Messages, notes: set[str]) -> list[tuple[str, Spans]]:
        """Return the chat's text, and where in it each answer to train on starts and stops.

        An answer is what its message adds to the prompt that the model would be given. Templates
        that remove earlier thinking change an answer once another follows, so it gets its own text.
        """
        if not any(message["role"] == "assistant" for message in chat):
            raise ValueError(f"it has no assistant's message, and none of the keys {ANSWERS}")
        if chat[-1]["role"] != "assistant":
            notes.add("messages after the last answer are not trained on")
        if any(message["role"] == "user" and not message["content"].strip() for message in chat):
            notes.add("a user's message is empty")
        texts: list[tuple[str, Spans]] = []
        for index, message in reversed(list(enumerate(chat))):
            if message["role"] != "assistant":
                continue
            is_empty = not message["content"].strip() and "tool_calls" not in message
            if not message["weight"] or is_empty or index == 0:
                notes.add("an answer of weight 0, with no text or with no prompt is not trained on")
                continue
            prompt = self(chat[:index], add_generation_prompt=True)
            text = self(chat[: index + 1]) if texts else self.checked(chat[: index + 1])
            start = len(prompt)
            if not text.startswith(prompt):  # It may end with a "<think>" that this answer lacks.
                start = shared_length(prompt, text)
                if start < shared_length(prompt, self(chat[:index])):
                    raise ValueError("the chat template changes a prompt once it has an answer")
            thinking = take(dict(message), "reasoning_content", "thinking", "reasoning")
            if thinking and thinking.strip() not in text:
                notes.add("the chat template leaves out an answer's reasoning")
            if not texts or not texts[-1][0].startswith(text):
                texts.append((text, []))
            texts[-1][1].append((start, len(text)))
        if len(texts) > 1:
            notes.add("the chat template rewrites earlier answers, so each has its own sample")
        return texts[::-1]
