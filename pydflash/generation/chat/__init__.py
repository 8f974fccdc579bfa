"""Chats. The native renderer makes the prompt, and `prompt.ChatPrompt` adds the grammar and the parser."""
