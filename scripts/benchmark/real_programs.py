"""real_programs.py NAME [FILE]: uses a published library, says "ready PID", and waits."""

import importlib
import os
import sys
from typing import Any

import numpy as np


def fastembed(library: Any) -> object:
    descriptions = importlib.import_module("fastembed.common.model_description")
    name = "Xenova/all-MiniLM-L6-v2"
    source = descriptions.ModelSource(hf=name)
    library.TextEmbedding.add_custom_model(name, descriptions.PoolingType.MEAN, True, source, 384)
    model = library.TextEmbedding(name, cache_dir=sys.argv[2])
    return model, [list(model.embed(["a few words " * 40] * count)) for count in (1, 128)]


def rapidocr_onnxruntime(library: Any) -> object:
    cv2, reader = importlib.import_module("cv2"), library.RapidOCR()
    for side in (400, 1400):
        page = np.full((side, side, 3), 255, np.uint8)
        for line in range(60, side, 120):
            cv2.putText(page, f"Line number {line}", (20, line), cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 0, 0), 2)
        assert reader(page)[0]
    return reader


def sherpa_onnx(library: Any) -> object:
    config = library.VadModelConfig(sample_rate=16000)
    config.silero_vad.model = sys.argv[2]
    detectors = [library.VoiceActivityDetector(config, buffer_size_in_seconds=60) for _ in range(20)]
    for detector in detectors:
        detector.accept_waveform(np.random.default_rng(0).random(16000, np.float32))
    return detectors


if __name__ == "__main__":
    kept = globals()[sys.argv[1]](importlib.import_module(sys.argv[1]))
    print("ready", os.getpid(), flush=True)
    sys.stdin.read()
