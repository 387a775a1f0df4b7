"""As a script, in an environment that has one extra and nothing else: runs the README's call.

python installed.py <extra>
"""

import importlib
import importlib.metadata
import importlib.util
import math
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def main(extra):
    framework = extra.removesuffix("-cuda")
    package = importlib.import_module(f"grpo_{framework}")
    assert ROOT not in Path(package.__file__).parents, "the checkout was imported, and not the wheel"
    assert package.__version__ == importlib.metadata.version("grpo-loss")
    assert importlib.util.find_spec("jax" if framework == "torch" else "torch") is None

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (code,) = [block for block in blocks if f"import grpo_{framework}\n" in block]
    exec(code, names := {})
    if framework == "torch":
        loss, gradient = names["result"].loss.detach(), names["weight"].grad
    else:
        loss, gradient = names["loss"], names["gradients"][1]
    assert math.isclose(loss.item(), names["same"].loss.item(), abs_tol=1e-5)
    assert 0 < abs(gradient).max() < math.inf

    if extra == "torch-cuda":
        torch = importlib.import_module("torch")
        torch.cuda.get_device_capability = lambda device: (9, 0)
        assert package.kernels.BACKENDS.choose(None, torch.device("cuda", 0)) == "triton"
    print(f"{extra}: ran with {framework} {importlib.metadata.version(framework)}")


if __name__ == "__main__":
    main(sys.argv[1])
