"""The layers that a GPU compiles, here on a CPU."""

import families
import fused_cases as cases
import pytest
import tiny
import torch
from ranks import Ranks

from skyrl_train.learners import way_probe
from skyrl_train.learners.base import Execution
from skyrl_train.models import fused_layers

CPU = torch.device("cpu")
NOTICE = "layers run uncompiled"
EXAMPLES = cases.examples_of(20)


@pytest.fixture(autouse=True)
def small_proofs(monkeypatch):
    monkeypatch.setattr(fused_layers, "PROOF_ROWS", 200)


@pytest.fixture(scope="module")
def expected(tiny_model):
    return cases.step(cases.learner_of(tiny_model("qwen3"), CPU, Execution()), EXAMPLES)


def compile_by(monkeypatch, change):
    """In the compiler's place, `change` gets the name and the outputs of each call. Returns the list of those names."""
    names = []

    def compiled(function, **options):
        return lambda *args: names.append(function.__name__) or change(function.__name__, function(*args))

    monkeypatch.setattr(torch, "compile", compiled)
    return names


def forms_of(config):
    with cases.compiling(CPU):
        return {name: form for name, _, form in way_probe.choose_way(config).fused}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "execution", "rank"),
    [
        ("qwen3", Execution(), 0),
        ("qwen3", Execution(dtype=torch.bfloat16, gradient_checkpointing=True), 0),
        ("qwen3", Execution(dtype=torch.bfloat16), 4),
        ("qwen3_moe", Execution(gradient_checkpointing=True), 0),
    ],
    ids=["float32", "recomputed", "lora", "moe"],
)
def test_compiled_layers_give_the_plain_gradient_at_any_length(tiny_model, architecture, execution, rank):
    cases.compare(tiny_model(architecture), CPU, execution, rank)


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", [{}, {"tensor_parallel_size": 2}], ids=["fsdp", "tensor"])
def test_and_on_two_ranks(tiny_model, parallelism):
    with Ranks(2, preload=["fused_cases"]) as ranks:
        ranks.run(2, cases.compare, tiny_model("qwen3"), CPU, Execution(gradient_checkpointing=True), **parallelism)


@pytest.mark.slow
def test_without_a_c_compiler_it_gives_way(tiny_model, expected, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    with cases.compiling(CPU), torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "absent"),)}):
        cases.assert_equal(cases.step(cases.learner_of(tiny_model("qwen3"), CPU, Execution()), EXAMPLES), expected)
    assert caplog.text.count(NOTICE) == 1 and "C++ compiler" in caplog.text


@pytest.mark.parametrize(
    ("wrong", "error"), [("_rms_norm", 1.01), ("_gating_gradient", 1.01), ("_rotation", torch.nan)]
)
def test_a_wrong_result_gives_way_before_it_is_used(tiny_model, expected, caplog, monkeypatch, wrong, error):
    def change(name, outputs):
        outputs[0][-1] *= error if name == wrong else 1
        return outputs

    compile_by(monkeypatch, change)
    with cases.compiling(CPU):
        cases.assert_equal(cases.step(cases.learner_of(tiny_model("qwen3"), CPU, Execution()), EXAMPLES), expected)
    assert caplog.text.count(NOTICE) == 1 and f"{wrong[1:]} gives other values" in caplog.text


@pytest.mark.parametrize("calls", [0, 24], ids=["at once", "while recomputing"])
def test_a_failure_gives_way_for_good(tiny_model, expected, caplog, monkeypatch, calls):
    def change(name, outputs):
        if len(names) > calls:
            raise RuntimeError("Cannot find a working triton installation")
        return outputs

    names = compile_by(monkeypatch, change)
    with cases.compiling(CPU):
        learner = cases.learner_of(tiny_model("qwen3"), CPU, Execution(gradient_checkpointing=True))
        cases.assert_equal(cases.step(learner, EXAMPLES), expected)
    assert caplog.text.count(NOTICE) == 1 and "triton" in caplog.text and len(names) == calls + 1


def test_a_lack_of_memory_is_not_the_compilers_failure(monkeypatch):
    def change(name, outputs):
        raise torch.OutOfMemoryError

    compile_by(monkeypatch, change)
    with cases.compiling(CPU) as compiler, pytest.raises(torch.OutOfMemoryError):
        compiler(fused_layers._gating, torch.ones(2, 4), torch.ones(2, 4))
    assert compiler.works


def test_nothing_is_compiled_on_a_cpu_or_when_torch_is_told_not_to(tiny_model, monkeypatch):
    names = compile_by(monkeypatch, lambda name, outputs: outputs)
    cases.step(cases.learner_of(tiny_model("qwen3"), CPU, Execution()), EXAMPLES)
    with cases.compiling(CPU), torch._dynamo.config.patch(disable=True):  # as by TORCH_COMPILE_DISABLE=1
        cases.step(cases.learner_of(tiny_model("qwen3"), CPU, Execution()), EXAMPLES)
    assert not names


def test_a_norm_is_narrowed_only_if_nothing_but_products_reads_it():
    assert forms_of(tiny.config("qwen3_moe")) == {
        "input_layernorm": "norm_for_products",
        "self_attn": "attention",
        "self_attn.q_norm": "norm",
        "self_attn.k_norm": "norm",
        "post_attention_layernorm": "norm",  # the experts read it
        "mlp": "mlp",
    }


@pytest.mark.slow
def test_layers_that_only_look_like_ours_are_left_alone():
    assert forms_of(families.config("gemma3_text")) == {"self_attn": "attention"}  # its norms add 1, and it has GELU
    assert "self_attn" not in forms_of(families.config("cohere"))  # it turns neighbouring pairs


def test_a_wrong_formula_is_caught_on_the_twin(monkeypatch):
    monkeypatch.setattr(fused_layers, "_rotation_gradient", fused_layers._rotation)
    with cases.compiling(CPU):
        way = way_probe.choose_way(tiny.config("llama", rms_norm_eps=3e-6))  # a config whose way is not cached
    assert way.name == "flat" and not way.fused and "not compiled: its gradient would be off" in str(way)
