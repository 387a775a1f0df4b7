"""A sample of `sweep.py`: the most used families, and one for each reason to keep padded rows."""

import pytest
import sweep

ON_THE_TREE = "llama qwen3_moe gemma3 gemma4_text gpt_oss deepseek_v3 glm4_moe olmo3 phi3 smollm3 granite starcoder2"
ON_THE_TREE += " qwen3_5_text qwen3_next bamba granitemoehybrid jamba minimax"
PADDED = "mamba llama4_text glm_moe_dsa bloom roberta bart rwkv"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*ON_THE_TREE.split(), *PADDED.split()])
def test_a_model_type_is_right(kind):
    outcome, detail = sweep.verdict(kind)
    assert outcome == ("tree" if kind in ON_THE_TREE.split() else "padded"), detail
