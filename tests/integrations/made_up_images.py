"""Images for any shrunk model of the sweep, found by trying each way in which processors lay them out."""

import inspect
import re

import torch
from vision_models import IMAGE, Picture, Rows

SIDE, PATCH = 16, 4
VISION_SIZES = {"image_size": SIDE, "patch_size": PATCH, "mm_tokens_per_image": 4, "pooling_kernel_size": 2}
VISION_SIZES |= dict.fromkeys(("out_hidden_size", "text_hidden_size", "projector_hidden_size", "projection_dim"), 32)
PATCHES = SIDE // PATCH


def _layouts(config, seed):
    def drawn(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    vision, places = getattr(config, "vision_config", config), torch.arange(PATCHES)
    frames, size = getattr(vision, "temporal_patch_size", 1), torch.tensor([[SIDE, SIDE]])
    grid, flat = torch.tensor([[1, PATCHES, PATCHES]]), drawn(1, PATCHES**2, 3 * PATCH**2)
    for shape in ([3 * frames * PATCH**2], [3 * PATCH**2], [3, PATCH, PATCH]):
        yield {"pixel_values": drawn(PATCHES**2, *shape), "image_grid_thw": grid}
    yield {"pixel_values": flat, "image_position_ids": torch.cartesian_prod(places, places)[None]}
    yield {"pixel_values": flat, "spatial_shapes": grid[:, 1:], "pixel_attention_mask": torch.ones(1, PATCHES**2)}
    for shape in ([3, SIDE, SIDE], [2, 3, SIDE, SIDE]):
        yield {"pixel_values": drawn(1, *shape)}
        yield {"pixel_values": drawn(1, *shape), "image_sizes": size}


def _fitting(model, inputs):
    """With as many placeholders as the model makes features, which its error says if they are not."""
    counts, failure = [PATCHES**2, 4], None
    for count in counts:
        rows = Rows(model.config.model_type, [[5, picture := Picture([IMAGE] * count, inputs), 7]])
        try:
            model(**{name: rows.batch[name] for name in ("input_ids", "attention_mask")}, **rows.inputs)
            return picture
        except Exception as error:
            told, failure = re.search(r"features:? (\d+)", str(error)), error
            counts += [int(told[1])] if told and len(counts) < 4 else []
    raise failure


def rows_with_images(model):
    takes, failure = inspect.signature(model.forward).parameters.keys(), None
    if "image_grid_pinpoints" in vars(model.config):
        model.config.image_grid_pinpoints = [[SIDE, SIDE]]
    for each in zip(*(_layouts(model.config, seed) for seed in range(3)), strict=True):
        if each[0].keys() <= takes:
            try:
                first, second, third = (_fitting(model, inputs) for inputs in each)
            except Exception as error:
                failure = failure or error
                continue
            prompts = [[5, 6, first, 7, 8], [5, 6, second, 7, 8], [5, 6, first, 7, third, 9], [5, 6, 7]]
            is_by_row = each[0].keys() == {"pixel_values"} and each[0]["pixel_values"].ndim == 5
            return Rows(model.config.model_type, prompts[: 2 if is_by_row else None] * 2)
    raise failure or ValueError("it takes no image that we can make")
