"""Speeds up a `transformers` model with pydflash's backbone, selector and trees, and gives the same text.

    pip install torch transformers
    python examples/transformers_engine.py "Write a Python function that merges two sorted lists."

It decodes greedily on the CPU. The model's layers must all have full attention.
"""

import argparse
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import pydflash


class Engine:
    def __init__(self, model: PreTrainedModel, draft: str | None, budget: int) -> None:
        self.model, self.budget, self.passes = model, budget, 0
        self.backbone = pydflash.Backbone(draft, model.get_input_embeddings().weight, device="cpu")
        self.selector = pydflash.Selector.load(
            draft=draft, lm_head=model.get_output_embeddings().weight, head_type="q8_0", device="cpu"
        )

    @torch.inference_mode()
    def stream(self, prompt: list[int]) -> Iterator[int]:
        cache = DynamicCache()
        logits, features = self.run_target(torch.tensor(prompt), cache)
        self.backbone.reset()
        self.backbone.append(features)
        tokens = [int(logits[-1].argmax())]
        while True:
            yield from tokens
            anchor, length = tokens[-1], cache.get_seq_length()

            # Draft a tree.
            scores = self.selector.score_candidates(self.backbone.block(anchor), anchor)
            tree = pydflash.build_tree(scores, self.budget)

            # Run all its nodes in one pass. Each sees the text so far, and its own ancestors.
            visible = torch.cat([torch.ones(len(tree), length, dtype=torch.bool), torch.tensor(tree.mask)], 1)
            positions = length + torch.tensor(tree.depths)
            logits, features = self.run_target(
                torch.tensor(tree.tokens), cache, visible[None, None], positions[None]
            )
            tokens, nodes = pydflash.verify(tree, logits)

            # Both models keep the path that was accepted, and forget the other nodes.
            self.backbone.append(features[nodes])
            kept = [*range(length), *(length + node for node in nodes)]
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]

    def run_target(
        self, tokens: Tensor, cache: DynamicCache, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the features that the drafter reads."""
        self.passes += 1
        output = self.model(tokens[None], mask, positions, cache, output_hidden_states=True)
        features = torch.cat([output.hidden_states[layer] for layer in self.backbone.feature_layers], -1)
        return output.logits[0], features[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default=pydflash.formats.DEFAULT_TARGET)
    parser.add_argument("--draft", help="a DFlash2 drafter for the model; the default is the bundled one")
    parser.add_argument("--budget", type=int, default=7, help="the drafted tokens in a tree")
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens to write")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation="sdpa")
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": args.prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    prompt = chat["input_ids"][0].tolist()
    engine = Engine(model, args.draft, args.budget)

    start, tokens = time.perf_counter(), []
    for token in engine.stream(prompt):
        tokens.append(token)
        if token == tokenizer.eos_token_id or len(tokens) == args.tokens:
            break
    drafted_seconds = time.perf_counter() - start

    start = time.perf_counter()
    plain = model.generate(**chat, max_new_tokens=args.tokens, do_sample=False)[0, len(prompt) :].tolist()
    plain_seconds = time.perf_counter() - start

    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"with drafts: {len(tokens)} tokens in {engine.passes} passes, {drafted_seconds:.2f} s")
    print(f"generate():  {len(plain)} tokens in {len(plain)} passes, {plain_seconds:.2f} s")
    print(f"the same tokens: {tokens == plain}")


if __name__ == "__main__":
    main()
