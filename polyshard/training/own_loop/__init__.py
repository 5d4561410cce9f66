"""The parts that `Trainer` uses in a user's own loop, in place of a config and a run folder."""
