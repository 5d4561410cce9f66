"""Each framework's way from a traceable module to a function of NumPy arrays."""

import numpy as np


def torch_export(module, example, folder):
    import torch

    torch.export.save(_exported(module, example), folder / "model.pt2")
    loaded = torch.export.load(folder / "model.pt2").module()
    return lambda inputs: loaded(*map(torch.tensor, inputs.values())).detach().numpy()


def _exported(module, example):
    import torch

    dynamic = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    tensors = tuple(map(torch.tensor, example.values()))
    return torch.export.export(module, tensors, dynamic_shapes=[dynamic] * len(tensors))


def onnx_runtime(module, example, folder):
    import onnxruntime
    import torch

    torch.onnx.export(_exported(module, example), f=folder / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda inputs: session.run(None, inputs)[0]


def paddle_predictor(module, example, folder):
    import paddle

    specs = [paddle.static.InputSpec([None, None], x.dtype, name) for name, x in example.items()]
    paddle.jit.save(module, str(folder / "model"), input_spec=specs)
    config = paddle.inference.Config(str(folder / "model.json"), str(folder / "model.pdiparams"))
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)

    def run(inputs):
        for name, x in inputs.items():
            predictor.get_input_handle(name).copy_from_cpu(x)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return run


def oneflow_graph(module, example, folder):
    import oneflow as flow

    class Graph(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.module = module

        def build(self, *inputs):
            return self.module(*inputs)

    def run(inputs):
        return np.array(graph(*map(flow.tensor, inputs.values())).numpy())

    graph = Graph()
    run(example)
    return run


RUNTIMES = {"torch": onnx_runtime, "paddle": paddle_predictor, "oneflow": oneflow_graph}
