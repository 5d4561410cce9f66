"""`polyshard generate`: from prompts, a file of them or a conversation to printed samples."""
