"""Compares embedding on a CPU with its peers: `bench_embeddings.py MODEL PROMPTS [--onnx FILE]`.

Each engine gets the same texts, and tokenizes, pools and normalizes them. They take turns, in one
process. The peers sort the texts by length, and run at each of `--batch-sizes`. They must be
installed: `pip install sentence-transformers onnxruntime`. The ONNX model must pool by the mean.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from surefoot import LLM
from surefoot.system.prompt_files import read_prompts


def with_surefoot(llm, texts):
    outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    return np.array([output.outputs.embedding for output in outputs])


def with_torch(model, threads, batch_size, texts):
    torch.set_num_threads(threads)
    vectors = model.encode(texts, batch_size=batch_size)
    torch.set_num_threads(1)  # As Surefoot has set it.
    return vectors


def with_onnx(session, model, batch_size, texts):
    ids = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
    order, vectors = sorted(range(len(ids)), key=lambda i: len(ids[i])), {}
    for first in range(0, len(order), batch_size):
        batch = order[first : first + batch_size]
        lengths = np.array([len(ids[i]) for i in batch])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        tokens = np.zeros_like(mask)
        tokens[mask == 1] = np.concatenate([ids[i] for i in batch])
        inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
        states = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
        for i, own, length in zip(batch, states[0], lengths, strict=True):
            vectors[i] = (total := own[:length].sum(0)) / np.linalg.norm(total)
    return np.array([vectors[i] for i in range(len(ids))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--onnx")
    parser.add_argument("--texts", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    args = parser.parse_args()

    texts = [prompt.messages[0]["content"] for prompt in read_prompts(args.prompts)]
    texts = Random(0).sample(texts, args.texts)
    model = SentenceTransformer(args.model, device="cpu")
    llm = partial(LLM, args.model, device="cpu", threads=args.threads)
    engines = {"Surefoot": partial(with_surefoot, llm())}
    engines["Surefoot, int8"] = partial(with_surefoot, llm(quantization="int8"))
    for size in args.batch_sizes:
        engines[f"sentence-transformers, {size}"] = partial(with_torch, model, args.threads, size)
    if args.onnx:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = args.threads
        session = onnxruntime.InferenceSession(args.onnx, options)
        for size in args.batch_sizes:
            engines[f"ONNX Runtime, {size}"] = partial(with_onnx, session, model, size)

    seconds, vectors = {name: [] for name in engines}, {}
    for _ in range(args.rounds):
        for name, run in engines.items():
            time.sleep(0.2)  # The last engine's threads stop spinning.
            run(texts[:2])
            began = time.perf_counter()
            vectors[name] = run(texts)
            seconds[name].append(time.perf_counter() - began)

    lengths = [min(len(ids), model.max_seq_length) for ids in model.tokenizer(texts)["input_ids"]]
    print(f"{sum(lengths)} tokens, in texts of {min(lengths)} to {max(lengths)}")
    for name, own in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(own, seconds["Surefoot"], strict=True)]
        print(
            f"{name:28}{sum(lengths) / statistics.median(own):7.0f} tokens/s; Surefoot is "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}); "
            f"largest difference {abs(vectors[name] - vectors['Surefoot']).max():.1e}"
        )


if __name__ == "__main__":
    main()
