"""Semantic segmentation with an ADE20K model from Transformers, loaded from safetensors and without remote code."""

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForSemanticSegmentation

from jointnet.photos.free_space import FREE_SPACE_CLASSES
from jointnet.photos.views import View
from jointnet.utils.errors import UserError, format_truncated_list

TILE_PIXELS = 512
PANORAMA_TILE_COUNT = 4
BACKGROUND_LABEL = -1


class Segmenter:
    """A `Labeller`, by Hugging Face name or directory. Classes are matched by name, so their order does not matter."""

    def __init__(self, source: str) -> None:
        try:
            self.processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            self.network, loading_info = AutoModelForSemanticSegmentation.from_pretrained(
                source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # The hub, its HTTP client and safetensors share no exception type.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(
                f"--segmenter {source}: could not be loaded ({cause}). Name a semantic segmentation model, "
                "or a directory with its safetensors weights and its image processor."
            ) from None
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise UserError(
                f"--segmenter {source}: has no weights for {format_truncated_list(missing_keys, 2)}. "
                "Name a model that was fine-tuned for segmentation."
            )
        names = [name.partition(",")[0].strip().lower() for _, name in sorted(self.network.config.id2label.items())]
        if "floor" not in names:
            raise UserError(f"--segmenter {source}: has no class 'floor'. Name a model that was trained on ADE20K.")
        self._ade20k_labels = np.array(
            [FREE_SPACE_CLASSES[name].label if name in FREE_SPACE_CLASSES else BACKGROUND_LABEL for name in names]
        )

    @torch.no_grad()
    def _segment_image(self, image: Image.Image) -> Image.Image:
        logits = self.network(**self.processor(images=image.convert("RGB"), return_tensors="pt")).logits
        return Image.fromarray(self._ade20k_labels[logits[0].argmax(0).numpy()].astype(np.int32))

    def __call__(self, view: View) -> np.ndarray:
        """A panorama is segmented in tiles of 90° by up to 90°, which resemble the model's training photos."""
        if view.fov is not None:
            return np.asarray(self._segment_image(view.image))
        width = PANORAMA_TILE_COUNT * TILE_PIXELS
        height = round(width * view.image.height / view.image.width)
        panorama = view.image.resize((width, height))
        top = max(0, (height - TILE_PIXELS) // 2)
        labels = Image.new("I", panorama.size, BACKGROUND_LABEL)
        for left in range(0, width, TILE_PIXELS):
            tile = panorama.crop((left, top, left + TILE_PIXELS, height - top))
            labels.paste(self._segment_image(tile).resize(tile.size, Image.Resampling.NEAREST), (left, top))
        return np.asarray(labels)
