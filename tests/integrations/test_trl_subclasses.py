"""Whatever a subclass, a patch or a late setting makes TRL do, the update is still the one that it would make."""

import contextlib
import functools
import warnings

import pytest
import torch
import trl
from tiny_models import tiny_model
from transformers import TrainerCallback
from trl.experimental.gmpo import GMPOTrainer
from trl_runs import Clearing, assert_same_run, run

from grpo_torch.integrations.trl import GRPOTrainer

OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05}
ONE_MICRO_BATCH = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 16}


def compare(ours, stock, warning=None, **keywords):
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = run(ours, **keywords)
    assert_same_run(found, run(stock, **keywords))
    messages = [str(each.message) for each in caught if "grpo_torch" in each.filename]
    assert len(messages) == len(set(messages))
    assert any(warning in message for message in messages) if warning else not messages, messages
    return found


class Gmpo(GMPOTrainer):
    """With the positional arguments of its base."""

    def __init__(self, model, reward, args, dataset, **more):
        super().__init__(model, reward, args, train_dataset=dataset, **more)


@pytest.mark.parametrize("settings", [{}, ONE_MICRO_BATCH], ids=["accumulating", "not"])
@pytest.mark.parametrize("order", [1, -1], ids=["beneath", "above"])
def test_an_objective_that_is_mixed_in(order, settings):
    both = type("Both", (GRPOTrainer, Gmpo)[::order], {})
    logs = compare(both, Gmpo, "_compute_loss", silent=lambda row: row < 4, **OFF_POLICY, **settings)[1]
    assert logs[-1]["computed_tokens/backward"] < 1


@pytest.mark.parametrize("name", ["compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"])
@pytest.mark.parametrize("where", ["class", "mixin"])
def test_a_method_that_is_replaced_beneath_the_adapter(monkeypatch, where, name):
    own = getattr(trl.GRPOTrainer, name)

    @functools.wraps(own)
    def changed(self, *args, **kwargs):
        found, factor = (
            own(self, *args, **kwargs),
            1 + (args[1] if "logps" in name else args[1]["prompt_ids"]).sum() % 3,
        )
        return (found[0] * factor, *found[1:]) if "logps" in name else found * factor

    stock = type("Mixin", (trl.GRPOTrainer,), {name: changed} if where == "mixin" else {})
    if where == "class":
        monkeypatch.setattr(trl.GRPOTrainer, name, changed)
    compare(type("Both", (GRPOTrainer, stock), {}), stock, name)


def test_a_scoring_method_that_reads_the_model_gets_the_real_one():
    class Reading(trl.GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, model, *args, **kwargs):
            logps, *rest = super()._get_per_token_logps_and_entropies(model, *args, **kwargs)
            return logps * (2 if hasattr(model, "config") else 1), *rest

    compare(type("Both", (GRPOTrainer, Reading), {}), Reading, "reads model.config")


@pytest.mark.parametrize("settings", [{}, OFF_POLICY, ONE_MICRO_BATCH], ids=["default", "old_logps", "one"])
def test_neftune_has_trls_noise(settings):
    compare(GRPOTrainer, trl.GRPOTrainer, "NEFTune", neftune_noise_alpha=5.0, **settings)


def catching(base, fault, at, discards):
    class Catching(base):
        calls, is_armed = 0, False

        def fail(self, place):
            if self.is_armed and place == fault:
                raise torch.OutOfMemoryError

        def _prepare_inputs(self, batch):
            self.fail("inputs")
            return super()._prepare_inputs(batch)

        def training_step(self, model, *args):
            if not self.calls:
                model.model.norm.register_forward_hook(lambda *_: self.fail("model"))
            self.calls += 1
            self.is_armed = self.calls == at
            try:
                self.fail("before")
                return super().training_step(model, *args)
            except torch.OutOfMemoryError:
                if discards:
                    model.zero_grad()
                self._step += 1
                return torch.zeros((), device=self.args.device)
            finally:
                self.is_armed = False

    return Catching


@pytest.mark.parametrize(
    ("fault", "at", "discards"),
    [("inputs", 8, False), ("before", 8, False), ("model", 8, False), ("inputs", 6, False), ("inputs", 6, True)],
)
def test_a_subclass_that_catches_an_error(fault, at, discards):
    ours, stock = (run(catching(base, fault, at, discards)) for base in (GRPOTrainer, trl.GRPOTrainer))
    for logs in (ours[1], stock[1]):
        logs[1].setdefault("step_time", 0)
    assert_same_run(ours, stock)


def test_a_subclass_that_only_watches_its_steps_keeps_the_saving():
    watching, plain = (run(base)[1] for base in (catching(GRPOTrainer, None, 0, False), GRPOTrainer))
    assert watching[-1]["computed_tokens/forward"] == plain[-1]["computed_tokens/forward"]


def test_the_trainer_is_as_it_was_after_training():
    trainer = run(GRPOTrainer)[2]
    assert "training_step" not in vars(trainer) and "backward" not in vars(trainer.accelerator)


@pytest.mark.parametrize("settings", [{"beta": -0.1}, {"epsilon": -0.1, "num_iterations": 2}], ids=["beta", "epsilon"])
def test_a_value_that_only_trl_takes(settings):
    compare(GRPOTrainer, trl.GRPOTrainer, "TRL's own objective", **settings)


@pytest.mark.parametrize(("first", "later"), [(0.1, 0.0), (0.0, 0.1)])
def test_an_entropy_coefficient_that_changes(first, later):
    class Changing(TrainerCallback):
        def __init__(self, trainer):
            self.trainer = trainer

        def on_step_end(self, *_, **__):
            self.trainer.entropy_coef = later

    with warnings.catch_warnings(action="ignore"):
        runs = [
            run(base, prepare=lambda trainer: trainer.add_callback(Changing(trainer)), entropy_coef=first)
            for base in (GRPOTrainer, trl.GRPOTrainer)
        ]
    assert_same_run(*runs)


def passes_of(base, **keywords):
    """The logs, and the shape of each pass of the last step with whether it had a gradient."""
    passes = []

    def watch(trainer):
        trainer.add_callback(Clearing(passes))
        norm = [module for name, module in trainer.model.model.named_children() if "norm" in name][-1]
        norm.register_forward_hook(lambda _, __, x: passes.append((x.shape[:2].numel(), x.requires_grad)))

    return run(base, prepare=watch, **keywords)[1], passes


def off_the_tree():
    return tiny_model("lfm2", layer_types=["conv"])


@pytest.mark.parametrize("make_model", [tiny_model, off_the_tree])
@pytest.mark.parametrize("settings", [{}, {"num_iterations": 2}, ONE_MICRO_BATCH, {"pad_to_multiple_of": 8}], ids=str)
def test_the_logs_have_the_share_of_tokens(make_model, settings):
    with (
        pytest.warns(UserWarning, match="runs on padded rows")
        if make_model is off_the_tree
        else contextlib.nullcontext()
    ):
        logs, ours = passes_of(GRPOTrainer, make_model=make_model, **settings)
    stock = passes_of(trl.GRPOTrainer, make_model=make_model, **settings)[1]
    for name, kinds in (("forward", (False, True)), ("backward", (True,))):
        mine, theirs = (sum(size for size, kind in passes if kind in kinds) for passes in (ours, stock))
        assert logs[-1][f"computed_tokens/{name}"] == pytest.approx(mine / theirs, abs=1e-4)
        assert mine <= theirs
    assert max(size for size, _ in ours) <= max(size for size, _ in stock)


@pytest.mark.filterwarnings("ignore:.*runs on padded rows")
def test_padded_passes_keep_trls_multiple():
    shapes = []

    def watch(trainer):
        trainer.add_callback(Clearing(shapes))
        trainer.model.model.embed_tokens.register_forward_hook(lambda _, args, __: shapes.append(args[0].shape))

    run(GRPOTrainer, off_the_tree, prepare=watch, pad_to_multiple_of=8)
    assert {width % 8 for _, width in shapes} == {0}
