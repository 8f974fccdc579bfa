"""Images in a chat: where they may come from, how they are decoded, and their place in the prompt."""
