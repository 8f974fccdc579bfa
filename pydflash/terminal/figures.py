"""A request's figures in one line, for the command and for the server's log."""

from pydflash.generation import Stats
from pydflash.terminal.console import counted


def figures(stats: Stats, replies: int = 1) -> str:
    """`stats` may be the total of several `replies`. The first token of each comes from its prompt."""
    parts = [counted(stats.tokens, "token")]
    if replies > 1:
        parts[0] += f" of {replies} replies"
    if stats.rounds:
        decoded = max(0, stats.tokens - replies)
        parts[0] += f" in {counted(stats.rounds, 'round')}"
        parts.append(f"{decoded / stats.rounds:.2f} tokens a round")
        parts.append(f"{decoded / stats.decode_seconds:.1f} tokens a second")
    if stats.drafted_tokens:
        parts.append(f"{stats.accepted_tokens} of {stats.drafted_tokens} drafted tokens accepted")
        if len(stats.sources) > 1:
            shares = (
                f"{name} {own.accepted_tokens} of {own.drafted_tokens}" for name, own in stats.sources.items()
            )
            parts[-1] += f" ({', '.join(shares)})"
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    prompt = f"prompt: {counted(stats.prompt_tokens, 'token')}{cached} in {stats.prompt_seconds:.2f} s"
    return f"{', '.join(parts)}; {prompt}"
