"""What the loop survives: too little memory, a stop, and trackers."""

import os
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from tests.conftest import colour_rows
from tests.tiny import tiny_model
from tests.worker.kernels.test_packing import gradients, sequences
from tests.worker.train.making import PLAN, learner_of, setup_of
from tune_magics.worker.kernels.batching import Packed, recomputes_activations
from tune_magics.worker.train import loop
from tune_magics.worker.train.methods.sft import SftLoss
from tune_magics.worker.train.rows import TrainingRow

ROWS = [TrainingRow([sequence], None, 1) for sequence in sequences()]
slow = pytest.mark.slow


def cramped(fits):
    """A loss on a device where only passes that `fits` accepts have room."""
    model = tiny_model()

    def allocate(_, inputs):
        if not fits(model, inputs[0].shape[1]):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.model.norm.register_forward_pre_hook(allocate)
    return SftLoss(setup_of(model, Packed, ROWS))


@pytest.fixture
def one_step(monkeypatch):
    # Adam's first step is only the gradient's sign.
    monkeypatch.setattr(loop, "make_optimizer", lambda model, *_: torch.optim.SGD(model.parameters()))

    def step(loss):
        with learner_of(loss) as learner:
            learner.step(learner.batch(ROWS, 0), 0, lr=1)
        return loss.setup.model.lm_head.weight

    return step


def test_a_step_that_runs_out_of_memory_is_redone_with_the_same_result(one_step):
    roomy = one_step(cramped(lambda model, tokens: True))
    loss = cramped(lambda model, tokens: tokens <= 28 or recomputes_activations(model))
    torch.testing.assert_close(one_step(loss), roomy)
    notices = loss.setup.events.notices
    assert "passes of 34 tokens" in notices[-2] and "computed again" in notices[-1]
    assert not torch.equal(roomy, tiny_model().lm_head.weight)


def test_it_gives_up_when_nothing_is_left_to_save(one_step):
    with pytest.raises(torch.OutOfMemoryError):
        one_step(cramped(lambda model, tokens: False))


def test_the_largest_batch_is_tried_without_changing_the_model():
    loss = cramped(lambda model, tokens: tokens <= 64)
    with learner_of(loss) as learner:
        learner.try_largest_step()
    assert "passes of 64 tokens" in loss.setup.events.notices[-1]
    assert torch.equal(loss.setup.model.lm_head.weight, tiny_model().lm_head.weight)
    assert not gradients(loss.setup.model)


@slow
def test_the_optimizer_numbers_its_weights_as_the_checkpoints_of_trainer_did(tmp_path):
    from transformers import Trainer, TrainingArguments

    model = tiny_model("qwen2")
    theirs = Trainer(model, TrainingArguments(tmp_path, use_cpu=True)).create_optimizer()
    ours = loop.make_optimizer(model, PLAN)
    for found, expected in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert expected["params"] and list(map(id, found["params"])) == list(map(id, expected["params"]))
        assert all(found[name] == expected[name] for name in ("betas", "eps", "weight_decay"))


@slow
@pytest.mark.parametrize("options", [{"tuning": "full"}, {"tuning": "dora"}, {"precision": "bf16"}])
def test_each_tuning_resumes_exactly_and_leaves_nothing_behind(train, tiny_base, options):
    options, environment = options | {"model": tiny_base, "max_steps": 4, "probes": []}, dict(os.environ)
    whole = train(colour_rows(8), name="whole", **options)
    train(colour_rows(8), stop_at=2, **options)
    resumed = train(colour_rows(8), **options)
    assert resumed._folder.history.began.step == 2
    assert [step["loss"] for step in resumed.metrics] == [step["loss"] for step in whole.metrics]
    assert not any(state._shared_state for state in (AcceleratorState, GradientState, PartialState))
    assert not [name for name in os.environ.keys() - environment if "ACCELERATE" in name]


@slow
def test_a_tracker_hears_what_trainer_would_tell_it(train, tiny_base, monkeypatch):
    from transformers import TrainerCallback
    from transformers.integrations import integration_utils

    heard = []

    def note(event):
        def method(self, args, state, control, model, logs=None, **_):
            assert model.config and args.to_dict()["max_steps"] == 2 and state.is_world_process_zero
            if event == "save":
                assert Path(args.output_dir, f"checkpoint-{state.global_step}").is_dir()
            heard.append(
                (event, state.global_step, *sorted({"loss", "eval_loss", "train_loss"} & set(logs or ())))
            )

        return method

    events = ("init_end", "train_begin", "step_end", "log", "evaluate", "save", "train_end")
    listener = type("Listener", (TrainerCallback,), {f"on_{event}": note(event) for event in events})
    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", listener)
    train(colour_rows(), model=tiny_base, max_steps=2, batch_size=2, report_to="tensorboard", probes=[])
    assert heard == [
        *[("init_end", 0), ("train_begin", 0), ("log", 0, "eval_loss"), ("evaluate", 0)],
        *[("step_end", 1), ("log", 1, "loss"), ("step_end", 2), ("log", 2, "loss")],
        *[("log", 2, "eval_loss"), ("evaluate", 2), ("save", 2), ("log", 2, "train_loss"), ("train_end", 2)],
    ]
    assert "TENSORBOARD_LOGGING_DIR" not in os.environ
