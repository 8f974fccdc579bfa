"""The tiny targets' byte-level BPE vocabulary: id = byte below 256, then merges, then control tokens."""

from gguf.vocab import bytes_to_unicode

MERGES = [
    *("t h", "th e", "i n", "in g", "a n", "an d", "e r", "o n", "r e", "a t", "e n", "o r", "e s", "i s"),
    *("i t", "o u", "a r", "a l", "s t", "l e", "l l", "h e", "u s", "us er", "e d", "o f", "t o", "m e"),
    *("Ġ the", "Ġ and", "Ġ in", "Ġ is", "Ġ of", "Ġ to", "Ġ a", "Ġ s", "Ġ w", "Ġ b", "Ġ c", "Ġ Ġ", "Ċ Ċ"),
]
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|mask|>"]
TOKENS = [
    *(character for _, character in sorted(bytes_to_unicode().items())),
    *(merge.replace(" ", "") for merge in MERGES),
    *CONTROL_TOKENS,
]
VOCAB = len(TOKENS)
BOS, EOS, MASK = map(TOKENS.index, CONTROL_TOKENS)

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
