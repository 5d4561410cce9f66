"""`polyshard.Trainer`, for a training loop of the user's own."""


class Trainer:
    pass
