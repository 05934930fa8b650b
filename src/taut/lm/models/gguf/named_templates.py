"""Write the chat templates that some GGUF files only name, since llama.cpp has them built in."""

_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)


def _mistral(system: str, user: str, gap: str) -> str:
    """Return a template that writes these expressions. `opens` says whether a message begins a user's turn."""
    return (
        "{{ bos_token }}{% for message in messages %}{% set text = message.content %}"
        "{% set opens = loop.first or loop.previtem.role == 'assistant' %}"
        f"{{{{ ({system}) if message.role == 'system' else ({user}) if message.role == 'user' else "
        f"'{gap}' + text + eos_token if message.role == 'assistant' else "
        "raise_exception('it has no place for the role ' + message.role) }}{% endfor %}"
    )


def _with_system_tokens(gap: str) -> str:
    return _mistral(f"'[SYSTEM_PROMPT]{gap}' + text + '[/SYSTEM_PROMPT]'", f"'[INST]{gap}' + text + '[/INST]'", gap)


def _with_system_in_turn(before: str, gap: str) -> str:
    opening = f"('{before}[INST]{gap}' if opens else '') + text"
    return _mistral(f"{opening} + '\n\n'", f"{opening} + '{before}[/INST]'", gap)


NAMED_TEMPLATES = {
    "chatml": _CHATML,
    "mistral-v1": _with_system_in_turn(" ", " "),
    "mistral-v3": _with_system_in_turn("", " "),
    "mistral-v3-tekken": _with_system_in_turn("", ""),
    "mistral-v7": _with_system_tokens(" "),
    "mistral-v7-tekken": _with_system_tokens(""),
}
