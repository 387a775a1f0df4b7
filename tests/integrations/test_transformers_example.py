"""`examples/distil_torch.py` brings a tiny student closer to its teacher."""

import runpy
from pathlib import Path

from tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parents[2] / "examples/distil_torch.py"


def test_the_student_learns(tmp_path):
    words = ["<pad>", "<end>", "<other>", "Explain", "Tell", "Why", "about", "in", "me", "a", ".", "?"]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<other>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "student")
    tiny_model(vocab_size=len(words)).save_pretrained(tmp_path / "student")
    tiny_model(vocab_size=len(words) + 4, hidden_size=48).save_pretrained(tmp_path / "teacher")

    folders = [f"--{name}={tmp_path / name}" for name in ("student", "teacher")]
    main = runpy.run_path(str(EXAMPLE))["main"]
    before, after = main([*folders, "--steps=12", "--new-tokens=4", "--learning-rate=1e-2"])
    assert 0 < after < 0.6 * before
