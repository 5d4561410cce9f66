"""A small classifier in PyTorch, which is the reference for `port.py`."""

import numpy as np
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8, momentum=0.1)
        self.act = nn.LeakyReLU(0.2)
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(8, 8)

    def forward(self, images):
        features = self.drop(self.act(self.norm(self.conv(images))))
        return self.head(features.mean((2, 3)))


def build():
    """The reference's builder returns the module, and then one array for each argument."""
    return Classifier(), np.random.default_rng(0).standard_normal((4, 3, 16, 16))
