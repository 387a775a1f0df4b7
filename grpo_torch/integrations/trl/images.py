"""The model's inputs for a batch's images, made once by TRL's own method, and once for each distinct image."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from grpo_torch.integrations.trl.proxy import Outputs
from grpo_torch.models import Ints


def _content(image: Any) -> Hashable:
    """A dataset decodes an image anew for each of its prompt's samples."""
    if isinstance(image, str):
        return image
    if hasattr(image, "getpalette"):  # one of PIL's, whose `info` may turn it or make it transparent
        return image.mode, image.size, image.tobytes(), str(image.getpalette()), str(image.info)
    return id(image)


def without_repeats(images: Sequence[Sequence[object] | None]) -> tuple[list[Sequence[object] | None], Ints]:
    """Each row's images if no earlier row has the same, and the first row that has them."""
    contents = {key: _content(image) for key, image in {id(x): x for row in images for x in row or ()}.items()}
    firsts: dict[Hashable, int] = {}
    same = [firsts.setdefault(tuple(contents[id(x)] for x in row or ()), number) for number, row in enumerate(images)]
    return [row if same[number] == number else None for number, row in enumerate(images)], np.array(same, np.int64)


def inputs_made_by(score: Callable[[Callable[..., Outputs]], object]) -> Mapping[str, Any]:
    """The keywords with which `score` calls the model that it is given."""
    made: dict[str, Any] = {}

    def model(**inputs: Any) -> Outputs:
        made.update(inputs)
        return Outputs({"log_probs": inputs["input_ids"]})

    score(model)
    return made
