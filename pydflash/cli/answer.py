"""One answer: its text on standard output, and its figures on standard error."""

from collections.abc import Iterator
from typing import Any, Unpack

from pydflash.cli.drafts import DraftView, Styles
from pydflash.generation import Chunk, Generator, Options, Output, Request
from pydflash.generation.tokenizer import Prompt
from pydflash.terminal.console import log, note, print_json, warn
from pydflash.terminal.figures import figures
from pydflash.terminal.progress import progress_bar, shows_progress


class Answerer:
    def __init__(
        self, generator: Generator, options: Options, *, as_json: bool, styles: Styles | None
    ) -> None:
        self.generator, self.options = generator, options
        self.text = ""
        """Of the last answer, as far as it came."""
        self._as_json, self._styles = as_json, styles
        if styles:
            note(f"drafts:  {styles.legend()}")

    def answer(self, prompt: Prompt, **changes: Unpack[Options]) -> None:
        self.text = ""
        request = self.generator.submit(prompt, **self.options | changes)
        try:
            self._stream(request)
        finally:
            request.cancel()
        output = request.result()
        if self._as_json:
            print_json(self._record(output))
        n_ctx, stats = self.generator.info.n_ctx, output.stats
        if output.finish_reason == "length" and stats.tokens != self.options.get("max_tokens"):
            advice = self.context_advice()
            warn(f"the context of {n_ctx} tokens is full, so the answer was cut short; {advice}")
        log.info(figures(stats))

    def context_advice(self) -> str:
        """The end of a message about a full context."""
        info = self.generator.info
        return "-c makes it larger" if info.n_ctx < info.n_ctx_train else "the model was not trained on more"

    def _stream(self, request: Request) -> None:
        show = DraftView(self.generator.token_bytes, self._styles).show if self._styles else str
        try:
            for chunk in self._chunks(request):
                self.text += chunk
                if not self._as_json:
                    print(show(chunk), end="", flush=True)
        finally:
            if not self._as_json:
                print(flush=True)

    def _chunks(self, request: Request) -> Iterator[Chunk]:
        if shows_progress():
            self._read_prompt(request)
        yield from request.poll()
        while not request.done:
            self.generator.step()
            yield from request.poll()

    def _read_prompt(self, request: Request) -> None:
        """Shows a bar if that takes more than one step."""
        self.generator.step()
        if request.done or not (progress := request.progress) or progress.processed == progress.total:
            return
        with progress_bar(
            "reading the prompt", "tokens", total=progress.total, initial=progress.processed
        ) as bar:
            while not request.done and bar.n < progress.total:
                self.generator.step()
                bar.update((request.progress or progress).processed - bar.n)

    def _record(self, output: Output) -> dict[str, Any]:
        record = vars(output) | {"stats": output.stats.as_dict()}
        del record["prompt_logprobs"]  # No flag asks for them.
        if output.logprobs is not None:
            record["logprobs"] = [
                self._token(token, logprob) | {"top": [self._token(*other) for other in top]}
                for token, logprob, top in output.logprobs
            ]
        return record

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": token, "text": self.generator.detokenize([token]), "logprob": logprob}
