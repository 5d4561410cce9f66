"""Small native models that can be built in any of the frameworks, rightly or with a fault."""

import importlib
from types import SimpleNamespace

import numpy as np

import polyshard


def framework(name):
    """Its layers under PyTorch's names, and with PyTorch's defaults."""
    polyshard.init(name, device="cpu")  # a bare import of OneFlow sets RANK for all later tests
    top = importlib.import_module(name)
    nn, is_paddle = top.nn, name == "paddle"
    F = nn.functional

    def pick(usual, paddle):
        return paddle if is_paddle else usual

    def parameter(values):
        if not is_paddle:
            return nn.Parameter(top.tensor(values))
        initializer = nn.initializer.Assign(values)
        return top.create_parameter(values.shape, "float32", default_initializer=initializer)

    def module(forward, **parts):
        class Custom(nn.Layer if is_paddle else nn.Module):
            def __init__(self):
                super().__init__()
                for key, part in parts.items():
                    setattr(self, key, part)

        Custom.forward = forward
        return Custom()

    def linear(inputs, outputs, bias=True):
        return nn.Linear(inputs, outputs, **pick({"bias": bias}, {"bias_attr": bias and None}))

    def batch_norm(size, momentum=0.1):
        kind = getattr(nn, pick("BatchNorm2d", "BatchNorm2D"))
        return kind(size, momentum=pick(momentum, 1 - momentum))

    def average_pool(count_padding=True):
        if is_paddle:
            return nn.AvgPool2D(3, 1, 1, exclusive=not count_padding)
        return nn.AvgPool2d(3, 1, 1, count_include_pad=count_padding)

    return SimpleNamespace(
        top=top,
        nn=nn,
        F=F,
        module=module,
        parameter=parameter,
        tensor=getattr(top, pick("tensor", "to_tensor")),
        permute=lambda x, *dims: x.transpose(dims) if is_paddle else x.permute(*dims),
        relu_=pick(lambda: nn.ReLU(inplace=True), lambda: module(lambda _, x: F.relu_(x))),
        Linear=linear,
        BatchNorm=batch_norm,
        AvgPool=average_pool,
        Conv=getattr(nn, pick("Conv2d", "Conv2D")),
        MaxPool=getattr(nn, pick("MaxPool2d", "MaxPool2D")),
    )


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def mlp(f, fault=""):
    def forward(self, x):
        x = self.drop(self.act(self.fc1(x)))
        return self.out(self.drop(self.act(self.fc2(x))))

    model = f.module(
        forward,
        fc1=f.Linear(8, 8),
        act=f.nn.ReLU()
        if fault == "activation"
        else f.nn.LeakyReLU(0.01 if fault == "slope" else 0.2),
        drop=f.nn.Dropout(0.5 if fault == "dropout rate" else 0.3),
        fc2=f.Linear(8, 8, bias=fault != "no bias"),
        out=f.Linear(8, 3),
    )
    if fault == "frozen":
        paddle = f.top.__name__ == "paddle"
        setattr(model.fc2.weight, "stop_gradient" if paddle else "requires_grad", paddle)
    return model


def convnet(f, fault=""):
    def residual(self, x):
        y = self.relu(self.bn(self.conv(x)))
        return self.relu(y * 1 if fault == "no residual" else x + y)

    def forward(self, x):
        return self.head(self.drop(self.pool(self.block(self.stem(x)))).flatten(1))

    stem = f.nn.Sequential(
        f.Conv(3, 4, 3, padding=0 if fault == "padding" else 1),
        f.BatchNorm(4),
        f.nn.ReLU(),
        f.MaxPool(2),
    )
    bn = f.BatchNorm(4, 0.9 if fault == "momentum" else 0.1)
    if fault == "left in eval":
        bn.eval()
    return f.module(
        forward,
        stem=stem,
        block=f.module(residual, conv=f.Conv(4, 4, 3, padding=1), bn=bn, relu=f.relu_()),
        pool=f.AvgPool(count_padding=fault != "pool's padding"),
        drop=f.nn.Dropout(0.25),
        head=f.Linear(64, 5),
    )


def block(f, fault=""):
    def attend(self, x):
        q, k, v = (
            f.permute(layer(x).reshape([2, 5, 2, 4]), 0, 2, 1, 3)
            for layer in (self.q, self.k, self.v)
        )
        scores = q @ f.permute(k.detach() if fault == "detached keys" else k, 0, 1, 3, 2)
        scores = scores * (8 if fault == "scale" else 4) ** -0.5
        scores = scores + f.tensor(np.triu(np.full((5, 5), -1e9, np.float32), 1))
        mixed = self.drop(self.softmax(scores)) @ v
        return {"hidden": self.o(f.permute(mixed, 0, 2, 1, 3).reshape([2, 5, 8])), "keys": k}

    def rms_norm(self, x):
        scale = ((x * x).mean(-1, keepdim=True) + self.eps).rsqrt()
        return x * (scale.detach() if fault == "detached norm" else scale) * self.weight

    def forward(self, x):
        x = x + self.drop(self.attn(self.norm1(x))["hidden"])
        return x + self.drop(self.mlp(self.norm2(x)))

    attention = f.module(
        attend,
        **{name: f.Linear(8, 8) for name in "qkvo"},
        softmax=f.nn.Softmax(2 if fault == "softmax's dim" else 3),
        drop=f.nn.Dropout(0.1),
    )
    is_paddle = f.top.__name__ == "paddle"
    gelu = f.nn.GELU(is_paddle or "tanh") if fault == "tanh GELU" else f.nn.GELU()
    return f.module(
        forward,
        norm1=f.nn.LayerNorm(8, 1e-6 if fault == "epsilon" else 1e-5),
        attn=attention,
        norm2=f.module(rms_norm, weight=f.parameter(normal(8)), eps=1e-6),
        mlp=f.nn.Sequential(f.Linear(8, 16), gelu, f.Linear(16, 8)),
        drop=f.nn.Dropout(0.1),
    )


INPUTS = {mlp: normal(6, 8), convnet: normal(4, 3, 8, 8), block: normal(2, 5, 8)}
