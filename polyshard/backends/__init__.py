"""The built-in backends. Like any other, each is reached through its entry point."""
