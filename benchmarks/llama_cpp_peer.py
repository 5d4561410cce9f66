"""llama.cpp, which `make bench` builds for this processor, called through its C interface."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(sys.prefix, "llama.cpp")
LIBRARY = FOLDER / "build/bin/libllama.so"


def _convert(name, weights):
    """Return a hub model as a GGUF file, which llama.cpp's own script writes at the first use."""
    path = FOLDER / f"{Path(name).name}-{weights}.gguf"
    if not path.exists():
        from huggingface_hub import snapshot_download

        source = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
        script = FOLDER / "vendor/llama.cpp/convert_hf_to_gguf.py"
        partial = path.with_suffix(".partial")
        command = [sys.executable, script, source, "--outtype", weights, "--outfile", partial]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        partial.replace(path)
    return path


def generate(work, weights, flash):
    """Decode greedily, with the batches of llama.cpp's own `batched-bench`."""
    sys.path.insert(0, str(FOLDER))
    os.environ["LLAMA_CPP_LIB_PATH"] = str(LIBRARY.parent)
    import llama_cpp as llama

    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    path = bytes(_convert(work.folder, weights))
    model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    rows, length = len(work.lengths), max(work.lengths)
    settings = llama.llama_context_default_params()
    settings.n_seq_max = rows
    settings.n_ctx = rows * math.ceil((length + work.new_tokens) / 256) * 256  # as it would pad it
    settings.n_batch = max(settings.n_batch, rows * length)
    settings.n_threads = settings.n_threads_batch = int(os.environ["OMP_NUM_THREADS"])
    settings.flash_attn_type = int(flash)
    context = llama.llama_init_from_model(model, settings)
    batch = llama.llama_batch_init(rows * length, 0, 1)

    def extend(ids, start):
        """Add `ids` [rows, count] at position `start`, and return each row's next token."""
        batch.n_tokens, count = ids.size, ids.shape[1]
        for i, token in enumerate(ids.ravel().tolist()):
            row, column = divmod(i, count)
            batch.token[i], batch.pos[i], batch.logits[i] = (
                token,
                start + column,
                column == count - 1,
            )
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
        status = llama.llama_decode(context, batch)
        assert status == 0, f"llama_decode returned {status}"
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (rows, vocab_size))
        return logits.argmax(1, keepdims=True)  # faster than llama.cpp's greedy sampler

    def step(number):
        prompts, count = work.request(number, vocab_size)
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        tokens = [extend(np.array(prompts), 0)]
        for position in range(length, length + count - 1):
            tokens.append(extend(tokens[-1], position))
        return np.hstack(tokens).tolist()

    return step
