"""A primitive that lacks a rule or a form is found before any user meets it."""

import dataclasses

import pytest

from tnn import ConfigError
from tnn._codegen import fusion_source, translation
from tnn._plan import commands
from tnn._primitives import arithmetic, by_row, functions, node, parameters
from tnn._primitives.node import PRIMITIVES, Axis, Builder, Primitive, Work
from tnn._primitives.time import Input
from tnn._primitives.types import Type
from tnn._runtimes.numpy import executable as numpy_executable
from tnn._runtimes.numpy import forms as numpy_forms
from tnn.interop._onnx_writer import forms as onnx_forms

IN_FUSIONS = {primitive for primitive in PRIMITIVES if primitive.work in (Work.POINTWISE, Work.REDUCTION, Work.ROUTINE)}
IN_FUSIONS.add(by_row.StepTotal)  # Its stage is a fusion that goes through the steps.
BACKENDS = [(numpy_forms.FORMS, numpy_executable.STAGES), (fusion_source.FORMS, translation.STAGES)]


@pytest.fixture(autouse=True)
def forget_new_primitives(monkeypatch):
    monkeypatch.setattr(node, "PRIMITIVES", list(PRIMITIVES))


def test_every_table_is_complete():
    assert len(IN_FUSIONS) > 25
    assert set(numpy_forms.FORMS) == set(fusion_source.FORMS) == IN_FUSIONS
    assert set(PRIMITIVES) <= set(onnx_forms.FORMS)
    stages = {kind for kind in vars(commands).values() if isinstance(kind, type) and issubclass(kind, commands.Stage)}
    assert set(numpy_executable.STAGES) == set(translation.STAGES) == stages - {commands.Stage, commands.OverRuns}


@pytest.mark.parametrize(
    ("base", "rules", "lacking"),
    [
        (arithmetic.Pointwise, {}, "derivative"),
        (functions.Function, {}, "slope"),
        (Primitive, {"crosses": Axis.NONE, "derivative": print}, "columns"),
        (Primitive, {"columns": print, "derivative": print}, "crosses"),
        (
            parameters.ReadsParameters,
            {"crosses": Axis.NONE, "columns": print, "derivative": print},
            "parameter_gradient",
        ),
    ],
)
def test_a_primitive_that_lacks_a_rule_cannot_be_defined(base, rules, lacking):
    with pytest.raises(TypeError, match=f"New does not define {lacking}"):
        type("New", (base,), rules)


@pytest.mark.parametrize(("forms", "stages"), BACKENDS, ids=["numpy", "kernels"])
def test_a_backend_that_lacks_a_form_cannot_be_imported(forms, stages):
    commands.require_complete("It", forms, stages)
    with pytest.raises(NotImplementedError, match="no form of the stage ColumnSums"):
        commands.require_complete("It", forms, set(stages) - {commands.ColumnSums})
    type("Cube", (functions.Function,), {"slope": lambda self, x, y: 3 * x * x})
    with pytest.raises(NotImplementedError, match="no form of Cube"):
        commands.require_complete("It", forms, stages)


def test_whatever_holds_a_parameter_says_how_it_learns():
    holders = [
        primitive
        for primitive in PRIMITIVES
        if any(field.type in (parameters.Parameter, parameters.Matrix) for field in dataclasses.fields(primitive))
    ]
    assert parameters.MatMul in holders
    assert all(issubclass(holder, parameters.ReadsParameters | parameters.WritesParameter) for holder in holders)


def test_primitives_are_frozen_and_equal_by_kind_and_fields():
    assert parameters.OneHot(3) == parameters.OneHot(3) != parameters.OneHot(4)
    assert arithmetic.Multiply() == arithmetic.Multiply() != arithmetic.ChainRule()
    with pytest.raises(dataclasses.FrozenInstanceError):
        parameters.OneHot(3).width = 4


def test_types_follow_from_the_arguments():
    builder = Builder()
    matrix, column, slow, few, many = (
        builder.make(Input(kind, key))
        for key, kind in enumerate([Type(6), Type(1), Type(1, rate=3), Type(1, 5), Type(1, 9)])
    )
    one = builder.make(arithmetic.Constant(1.0))
    assert builder.make(arithmetic.Add(), column, matrix).type == Type(6)
    assert builder.make(arithmetic.Add(), one, slow).type.rate == 3
    assert [builder.make(kind(), one).type.rate for kind in (functions.Exp, arithmetic.Copy)] == [None, 1]
    assert builder.make(arithmetic.Where(), one, few, many).type.bound == 9
    assert not builder.make(arithmetic.Add(), few, many).type.is_index
    with pytest.raises(ConfigError, match="rates 1 and 3"):
        builder.make(arithmetic.Add(), column, slow)
    with pytest.raises(ConfigError, match="not an index"):
        builder.make(parameters.OneHot(3), one)
