"""The guide's losses, with a real teacher behind a server, against KL over transformers' whole vocabulary."""

import contextlib

import pytest
import torch
from transformers import AutoTokenizer

from logitd.cli import main
from tests.support.files import read_rows
from tests.support.models import SMOL, reference_logprobs, tiny_model
from tests.support.pages import ADDRESS, arguments, blocks, run_page
from tests.support.server import Server

PAGE = "guides/distillation.md"
each_loss = pytest.mark.parametrize("loss", ["forward_kl", "reverse_kl"])
ROUNDING = 1e-4
COLD = 0.05  # At this temperature the best k hold all the mass that float32 can see.


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    file, *flags = arguments(PAGE, "logitd score")
    flags[flags.index("--model") + 1] = SMOL
    with Server(SMOL, "--dtype", "float32") as server:
        with contextlib.chdir(folder := tmp_path_factory.mktemp("distillation")):
            (folder / file).write_text(*blocks(PAGE, "jsonl"))
            assert main(["score", file, *flags, "--url", server.url]) == 0
            names = run_page(PAGE, {ADDRESS: server.url, SMOL: tiny_model()})
        names["rows"] = read_rows(folder / "teacher.parquet")
        yield names


@pytest.fixture(scope="module")
def teacher_logits(guide):
    return torch.from_numpy(reference_logprobs(SMOL, guide["ids"]))[:-1]


@pytest.fixture
def at_temperature(guide, teacher_logits, monkeypatch):
    """Return the teacher's logits and the guide's loss, both in units of logits already divided by the temperature."""

    def prepare(loss, temperature):
        monkeypatch.setitem(guide, "temperature", temperature)
        return teacher_logits / temperature, lambda logits: guide[loss](logits * temperature, guide["ids"])

    return prepare


def true_kl(loss, teacher, student):
    teacher, student = (logits.detach().double().log_softmax(1) for logits in (teacher, student))
    log_p, log_q = (teacher, student) if loss == "forward_kl" else (student, teacher)
    return torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean").item()


def value_and_gradient(function, logits):
    logits = logits.clone().requires_grad_()
    value = function(logits)
    return value.item(), torch.autograd.grad(value, logits)[0]


def noise_like(logits):
    return torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))


def test_the_stored_rows_teach_what_the_teacher_knows(guide):
    decode = AutoTokenizer.from_pretrained(SMOL).decode
    for row, answer in zip(guide["rows"], ["Air scatters blue light most.<|im_end|>", " Paris."], strict=True):
        mask = torch.tensor(row["loss_mask"])
        assert decode(torch.tensor(row["token_ids"])[mask]) == answer
        teacher = torch.from_numpy(reference_logprobs(SMOL, row["token_ids"]))
        value, gradient = value_and_gradient(lambda logits, row=row: guide["stored_kl"](logits, row), teacher)
        assert value == pytest.approx(0, abs=ROUNDING) and gradient.abs().sum() < 1e-3
        whole = true_kl("forward_kl", teacher[:-1][mask[1:]] / 2, teacher[:-1][mask[1:]])
        assert 0.01 < guide["stored_kl"](teacher * 2, row) < whole + ROUNDING


def test_the_gradient_reaches_the_student(guide):
    gradient = guide["student"].lm_head.weight.grad
    assert gradient.any()
    assert gradient.isfinite().all()


@each_loss
@pytest.mark.parametrize("temperature", [2, 1, COLD])
def test_the_teacher_has_no_loss_and_no_gradient(at_temperature, loss, temperature):
    teacher, function = at_temperature(loss, temperature)
    value, gradient = value_and_gradient(function, teacher)
    assert value == pytest.approx(0, abs=ROUNDING)
    assert gradient.abs().sum() < 1e-3


@each_loss
@pytest.mark.parametrize("temperature", [2, 1])
def test_other_students_have_a_loss_between_zero_and_the_true_kl(at_temperature, loss, temperature):
    teacher, function = at_temperature(loss, temperature)
    # A sum over the best k alone would reward a student that moves mass into them, or out of them.
    best = torch.zeros_like(teacher).scatter(1, teacher.topk(64).indices, 1)
    for student in (teacher + best, teacher - best, teacher + noise_like(teacher), teacher * 2, teacher / 2):
        assert 0.01 < function(student).item() < true_kl(loss, teacher, student) + ROUNDING


@each_loss
@pytest.mark.parametrize(("temperature", "sharpening"), [(COLD, COLD), (1, 1 / COLD)], ids=["teacher", "student"])
def test_a_side_with_no_mass_outside_the_best_k_still_trains(at_temperature, loss, temperature, sharpening):
    teacher, function = at_temperature(loss, temperature)
    student = teacher * sharpening
    sharper = student if sharpening > 1 else teacher
    assert (sharper.double().softmax(1).topk(16).values.sum(1) > 1 - 1e-9).all()
    value, gradient = value_and_gradient(function, student)
    assert 0 < value < true_kl(loss, teacher, student) + ROUNDING
    assert gradient.isfinite().all()
    assert true_kl(loss, teacher, student - gradient) < true_kl(loss, teacher, student)


@each_loss
def test_gradient_descent_brings_the_true_kl_down(at_temperature, loss):
    teacher, function = at_temperature(loss, 1)
    student = teacher + noise_like(teacher)
    before = true_kl(loss, teacher, student)
    for _ in range(30):
        # The loss is a mean over positions, so this is a step of 2 for each.
        student = student - 2 * len(student) * value_and_gradient(function, student)[1]
    assert true_kl(loss, teacher, student) < before / 2
