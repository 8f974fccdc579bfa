"""A chat's fields and the server's defaults, as the conversation that `Generator.chat` would make of them."""

from typing import cast

from pydflash.errors import BadValueError, ModelError, OptionError
from pydflash.generation import Generator
from pydflash.generation.chat.conversation import ChatFields, ChatOptions, Conversation
from pydflash.server.chat_request import with_notes_for_images
from pydflash.server.conversation import ChatBody
from pydflash.server.errors import refuse
from pydflash.server.intake import check_abandoned
from pydflash.server.settings import Settings


def conversation(generator: Generator, settings: Settings, body: ChatBody) -> Conversation:
    """A model's chat templates are analysed at the first chat, which is refused if that fails."""
    defaults = {
        "reasoning_format": settings.reasoning_format,
        "reasoning_budget_tokens": settings.reasoning_budget,
        "reasoning_budget_message": settings.reasoning_budget_message,
        "continue_final_message": None if settings.prefill_assistant else False,
    }
    names = {"tools", "chat_template_kwargs", *ChatFields.__optional_keys__}
    fields = body.model_dump(include=names)
    if body.reasoning_budget_tokens == -1:
        del fields["reasoning_budget_tokens"]
    given = {name: value for name, value in fields.items() if value is not None}
    options = cast(ChatOptions, {**body.options(generator, settings), **defaults, **given})
    variables = settings.defaults.get("chat_template_kwargs")
    messages = [message.for_template() for message in body.messages]
    if not generator.info.mmproj:
        messages = list(map(with_notes_for_images, messages))
    try:
        return Conversation(
            generator.tokenizer, messages, options, {"chat_template_kwargs": variables}, check_abandoned
        )
    except OptionError:
        raise
    except (BadValueError, ModelError) as error:
        raise refuse("messages", str(error)) from None
