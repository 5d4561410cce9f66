"""The time that the host takes to draw a new model's weights, at Llama-3.2-1B's shape."""

import time

from work import LLAMA_1B

import polyshard


def main():
    mesh = polyshard.init("torch", device="cpu")
    start = time.perf_counter()
    model = polyshard.build(polyshard.LlamaSpec(**LLAMA_1B), mesh)
    seconds = time.perf_counter() - start
    count = sum(p.numel() for p in model.parameters())
    print(
        f"{count:,} initial weights on {mesh.backend.job.own_cores} core(s): {seconds:.1f} s, "
        f"or {seconds / count * 1e9:.1f} ns each"
    )


if __name__ == "__main__":
    main()
