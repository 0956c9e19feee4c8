"""Writes the random checkpoints in fixtures/checkpoints, and the features that transformers computes from them.

python tests/make_tiny_checkpoints.py      (needs the `peers` extra)
"""

import json
import string
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

OUTPUT_DIRECTORY = Path(__file__).parent / "fixtures/checkpoints"
SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
IMAGE_SIZE = {"height": 32, "width": 32}
TEXTS = ["this is a photo of green tea.", "Świeże " * 20]


def randomize_weights(model):
    """Replace the initial zero biases and unit scales, with which swapped parameters would go undetected."""
    for name, weight in model.named_parameters():
        is_norm_scale = "norm" in name and name.endswith("weight")
        weight.data = 0.25 * torch.randn_like(weight) + (1 if is_norm_scale else 0)
    return model.eval()


def write_siglip(directory, image):
    vocabulary = {token: index for index, token in enumerate(["<eos>", "<unk>", "<pad>", *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    sizes = SIZES | {"intermediate_size": 24}
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": len(vocabulary), "bos_token_id": None, "eos_token_id": 0},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
    )
    model = randomize_weights(transformers.SiglipModel(config))
    processor = transformers.SiglipImageProcessorPil(size=IMAGE_SIZE, resample=2)
    for component in (model, processor, tokenizer):
        component.save_pretrained(directory)
    tokens = tokenizer([text.lower() for text in TEXTS], padding="max_length", max_length=64, truncation=True)
    return {
        "image": model.vision_model(**processor(image, return_tensors="pt")).pooler_output[0].tolist(),
        "texts": dict(zip(TEXTS, model.text_model(torch.tensor(tokens.input_ids)).pooler_output.tolist(), strict=True)),
    }


def write_dinov2(directory, image, model_type):
    """The checkpoint is sharded, and its input size requires resampled position embeddings."""
    config = transformers.AutoConfig.for_model(model_type, **SIZES, mlp_ratio=2, image_size=56, patch_size=8)
    model = randomize_weights(transformers.AutoModel.from_config(config))
    processor = transformers.BitImageProcessorPil(size=IMAGE_SIZE, crop_size=IMAGE_SIZE)
    model.save_pretrained(directory, max_shard_size="30KB")
    processor.save_pretrained(directory)
    return {"image": model(**processor(image, return_tensors="pt")).pooler_output[0].tolist()}


def main():
    torch.manual_seed(0)
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    rows, columns = np.mgrid[:40, :90]
    pixels = np.stack([rows * columns // 14, rows + 2 * columns, 2 * (rows ^ columns)], axis=-1)
    image = Image.fromarray(pixels.astype(np.uint8))
    image.save(OUTPUT_DIRECTORY / "picture.png")
    reference = {"siglip": write_siglip(OUTPUT_DIRECTORY / "siglip", image)}
    for model_type in ("dinov2", "dinov2_with_registers"):
        reference[model_type] = write_dinov2(OUTPUT_DIRECTORY / model_type, image, model_type)
    (OUTPUT_DIRECTORY / "reference.json").write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    main()
