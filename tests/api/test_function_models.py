"""Models that are Python functions. The expected values are conjugate posteriors."""

import importlib
import inspect
import math
import pickle
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from jupyter_client import KernelManager

import planppl
import planppl.language as pl
from planppl.frontend.python.stub_generator import generate_stubs
from planppl.language import Bernoulli, Beta, Gaussian, InvGamma, observe, sample, symbolic
from planppl.language import Gaussian as Normal
from planppl.language.timeseries import local_level
from planppl.tracer.interpreter.builtin_functions import get_builtin_signatures

PRIOR_VARIANCE = 3.0
WEIGHTS = np.array([[1.0, 2.0], [0.0, 1.0]])
SETTINGS = SimpleNamespace(offsets=[1, (2, {"last": np.float32(4)})])


@planppl.model
def location(readings, noise=1.0):
    """Return the mean of the readings."""
    x = draw_location()
    for reading in readings:
        observe(Gaussian(x, noise), reading)
    return x


def draw_location(centre=0):
    x: symbolic = sample(Gaussian(centre, PRIOR_VARIANCE))
    return x


@planppl.model
def walk(rows):
    x = sample(Gaussian(0, PRIOR_VARIANCE))
    for row in rows:
        x = local_level(x, var=1)
        observe(Gaussian(x, 1), row.y)
        yield x
    return x


def get_diagnostic(model):
    with pytest.raises(planppl.Error) as error:
        model.check()
    return error.value.diagnostics[0]


@pytest.fixture
def import_text(tmp_path, monkeypatch):
    """Provide a function that writes the module `name` with `text`, and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write_and_import(name, text):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        names.add(name)
        return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)

    yield write_and_import
    for name in names:
        sys.modules.pop(name, None)


def test_defaults_helpers_and_present_globals(monkeypatch):
    assert location.check().plan == {"x": "symbolic"}
    assert location.run([4.0]).result == pytest.approx({"mean": 3, "sd": math.sqrt(0.75)})
    assert location.run([4.0], arg={"noise": 3}).result["mean"] == pytest.approx(2)
    monkeypatch.setitem(globals(), "PRIOR_VARIANCE", 1.0)
    assert location.run([4.0]).result["mean"] == pytest.approx(2)
    assert (location.__name__, location.__doc__) == ("location", "Return the mean of the readings.")


def test_values_have_the_meaning_that_python_gives_them():
    double = lambda x: 2 * x  # noqa: E731
    transforms = [double, math.sqrt]
    start = 5

    def compute(readings, shift=start * 2, *, scale=np.float64(0.5)):  # noqa: B008
        exp = math.exp(0) + np.linalg.inv(WEIGHTS)[0, 1]
        product = (WEIGHTS * 2) @ np.array([1, math.pi])
        squares = [start * start for start in range(start)]
        items = [function(9) for function in transforms]
        return [exp, product[0], sum(squares), SETTINGS.offsets[1][1]["last"], shift * scale] + items  # noqa: RUF005

    start = 4
    assert [item["mean"] for item in planppl.model(compute).run([0]).result] == pytest.approx(compute([0]))


def test_aliases_and_models_that_call_models():
    @planppl.model
    def outer(readings):
        mean: pl.sample = pl.sample(Normal(pl.mean(pl.Uniform(0, 2)), sd=1e-9))
        return mean + location(readings, noise=3)

    assert outer.check().plan == {"mean": "sample", "x": "symbolic"}
    assert outer.run([4.0], particles=10).result["mean"] == pytest.approx(3)


def test_closures_of_one_function_keep_their_own_values():
    def make_coin(heads):
        @planppl.model
        def coin(tosses):
            p = sample(Beta(heads, 1))
            for toss in tosses:
                observe(Bernoulli(p), toss)
            return p

        return coin

    first, second = make_coin(1), make_coin(7)
    both = planppl.model(lambda tosses: (first(tosses), second(tosses)))
    assert [p["mean"] for p in both.run([1, 0]).result] == pytest.approx([2 / 4, 8 / 10])


def test_recursion_between_files_and_reloading(import_text):
    even_text = """
        import planppl, odd_part
        @planppl.model
        def is_even(rows, n=7):
            return True if n == 0 else odd_part.is_odd(rows, n - 1)
    """
    odd_text = """
        import even_part
        def is_odd(rows, n):
            return {} if n == 0 else even_part.is_even(rows, n - 1)
    """
    import_text("odd_part", "")
    module = import_text("even_part", even_text)
    import_text("odd_part", odd_text.format(False))
    assert module.is_even.run([0]).result["mean"] == 0
    import_text("odd_part", "\n" + odd_text.format(0.25))
    assert module.is_even.run([0]).result["mean"] == 0.25


def test_diagnostics_point_into_the_python_file():
    @planppl.model
    def unsatisfiable(readings):
        é = 1; r: symbolic = sample(InvGamma(1, 1))  # fmt: skip  # noqa: E702
        observe(Gaussian(0, r + é), readings[0])

    span = unsatisfiable.check().diagnostics[0].span
    assert (span.source.name, span.text) == (__file__, "r: symbolic")
    assert span.line == unsatisfiable.__wrapped__.__code__.co_firstlineno + 2
    with pytest.raises(planppl.Error) as error:
        location.run([1.0], arg={"noise": -1})
    assert error.value.diagnostics[0].span.text == "Gaussian(x, noise)"


@pytest.mark.parametrize(
    "value, message",
    [
        (np.mean, "is Python's `numpy.mean`"),
        (np.zeros(200_000), "has more than 100,000 items"),
        ([1, math.nan], "contains NaN"),
        ([{1}], "has an item that is a Python `set`"),
        (eval("lambda: 1"), "has no source code"),
    ],
)
def test_unsupported_value_is_an_error_at_its_use(value, message):
    diagnostic = get_diagnostic(planppl.model(lambda rows: value))
    assert (diagnostic.code, diagnostic.span.text) == ("unsupported-value", "value")
    assert message in diagnostic.message


def test_python_cannot_call_a_model_or_a_builtin():
    for call in lambda: location([1]), lambda: sample(None), lambda: local_level(0, 1):
        with pytest.raises(planppl.Error) as error:
            call()
        assert error.value.diagnostics[0].code == "called-from-python"


def test_saved_state_pickle_and_groups(tmp_path, monkeypatch):
    rows = [{"g": "a", "y": 1.0}, {"g": "a", "y": 2.0}, {"g": "b", "y": 5.0}]
    expected = walk.run(rows).result
    assert pickle.loads(pickle.dumps(walk)).run(rows).result == expected
    assert walk.run(rows, by="g", threads=1)["b"].result["mean"] == pytest.approx(4)
    walk.run(rows[:2], save_state=tmp_path / "state")
    assert walk.run(rows[2:], resume=tmp_path / "state").result == pytest.approx(expected)
    monkeypatch.setitem(globals(), "PRIOR_VARIANCE", 1.0)
    with pytest.raises(planppl.Error, match="another program"):
        walk.run(rows[2:], resume=tmp_path / "state")


def test_jupyter_kernel_follows_redefined_cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the path of a socket is limited to about 100 bytes
    manager = KernelManager(transport="ipc", ip="socket")
    manager.start_kernel()
    client = manager.client()

    def execute_cell(code):
        return client.execute_interactive(code, timeout=60, output_hook=lambda message: None)["content"]

    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        execute_cell("import planppl\n@planppl.model\ndef model(rows):\n    return draw()")
        assert execute_cell("model.check()")["evalue"] == "Cell In[1]:4: `draw` is not defined"
        for plan in "symbolic", "sample":
            execute_cell(f"def draw():\n    x: {plan} = sample(Gaussian(0, 1))\n    return x")
            assert execute_cell(f"assert model.check().plan == {{'x': '{plan}'}}")["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_language_has_every_builtin_with_its_signature():
    signatures = get_builtin_signatures()
    assert set(pl.__all__) == {*signatures, "symbolic", "Distribution", "Value"}
    for name, signature in signatures.items():
        definition = getattr(pl, name)
        if signature and definition.__module__ != "builtins":
            parameters = inspect.signature(definition).parameters.values()
            named = [item for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
            assert tuple(item.name for item in named) == signature.parameter_names, name
            assert sum(item.default is item.empty for item in named) == signature.required_count, name
            assert (len(named) < len(parameters)) == signature.is_variadic, name
            assert definition.__doc__, name


def test_library_stubs_are_current():
    for path, text in generate_stubs().items():
        message = "run `python -m planppl.frontend.python.stub_generator`"
        assert path.read_text() == text, message
