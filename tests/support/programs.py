"""Programs that know nothing of hptio. Run as a script, this prints a digest of each result."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

CHAT, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
EXPORT, PROMPT = "Xenova/all-MiniLM-L6-v2", "The capital of France is"


def results(local):
    import diffusers
    import numpy as np
    import onnxruntime
    import torch
    import transformers
    from huggingface_hub import hf_hub_download
    from sentence_transformers import SentenceTransformer

    def digest(array):
        assert np.isfinite(array).all() and array.std() > 0
        return hashlib.sha256(array.tobytes()).hexdigest()

    def image(pipe):
        noise = torch.Generator().manual_seed(0)
        return digest(
            pipe("a cab", num_inference_steps=1, generator=noise, output_type="np").images
        )

    generate = transformers.pipeline("text-generation", CHAT)
    yield "pipeline", generate(PROMPT, max_new_tokens=8, do_sample=False)[0]["generated_text"]
    yield "SentenceTransformer", digest(SentenceTransformer(EMBEDDER).encode([PROMPT]))
    session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"))
    inputs = {each.name: np.ones((1, 4), np.int64) for each in session.get_inputs()}
    yield "onnxruntime", digest(session.run(None, inputs)[0])
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(local / "pipeline")
    yield "from_pretrained", image(pipe)
    pipe.vae = diffusers.AutoencoderKL.from_single_file(
        str(local / "vae.safetensors"), config=str(local / "pipeline"), subfolder="vae"
    )
    yield "from_single_file", image(pipe)
    pipe.load_lora_weights(local, weight_name="lora.safetensors")
    yield "load_lora_weights", image(pipe)
    for name in sorted(local.glob("*.gguf")) if shutil.which("llama-simple") else ():
        if "-of-" not in name.name or "-00001-of-" in name.name:
            command = ["llama-simple", "-m", name, "-n", "8", PROMPT]
            yield (
                name.name,
                subprocess.run(command, capture_output=True, check=True).stdout.decode(),
            )


if __name__ == "__main__":
    print(json.dumps(dict(results(Path(sys.argv[1])))))
