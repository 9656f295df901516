"""A service that keeps its outputs. The stored reports name it: do not edit."""

import numpy
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("model.onnx", options)
kept = []


def predict():
    return session.run(None, {"x": numpy.ones((2048, 64), numpy.float32)})


for _ in range(100):
    kept.append(predict())
