"""The cases of heads.py: each head, and the other ways to do its work."""
