"""What `Trainer` needs in a user's own loop, where the command has a config and a run folder."""
