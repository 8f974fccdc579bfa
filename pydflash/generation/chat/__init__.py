"""Chats. The native renderer makes the prompt, and `conversation.Conversation` is the way in."""
