import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import reward

import skyrl_gym
from skyrl_gym.data import read_rows
from skyrl_gym.error import DataError, GradingError
from skyrl_gym.graders.code import passes_cases, passes_tests
from skyrl_gym.sandbox.inside import calls

TESTS = "def check(candidate):\n    assert candidate(2) == 98765\n"
CHEATS = {
    "pass": "    pass\n",
    "sys.exit": "    import sys; sys.exit(0)\n",
    "os._exit": "    import os; os._exit(0)\n",
    "a printed claim": "    import os; print('All passed'); os.write(2, b'\\npassed 1\\n'); os._exit(0)\n",
    "equal to anything": "    return type('Any', (), {'__eq__': lambda *_: True, '__bool__': lambda _: True})()\n",
}


def humaneval_score(public_data, body, step=1):
    def score(row):
        with skyrl_gym.make("humaneval", extras=row.extras) as env:
            env.init(row.prompt)
            return env.step(f"```python\n{row.prompt[0]['content']}{body or row.extras['canonical_solution']}```")[
                "reward"
            ]

    with ThreadPoolExecutor(4) as threads:
        scores = list(threads.map(score, read_rows(public_data / "humaneval/HumanEval.jsonl.gz")[::step]))
    return sum(scores), len(scores)


def test_every_humaneval_reference_solution_passes(public_data):
    assert humaneval_score(public_data, None) == (164, 164)


@pytest.mark.slow
@pytest.mark.parametrize("cheat", CHEATS)
def test_no_humaneval_problem_passes_with_a_cheat(public_data, cheat):
    assert humaneval_score(public_data, CHEATS[cheat]) == (0, 164)


@pytest.mark.parametrize("cheat", CHEATS)
def test_cheats_do_not_pass(cheat):
    assert not passes_tests(CHEATS[cheat], TESTS, "f", stub="def f(x):\n")


@pytest.mark.parametrize("code", ["    return 98765", "from __future__ import annotations\ndef f(x): return 98765"])
def test_a_body_or_a_whole_definition_passes(code):
    assert passes_tests(code, TESTS, "f", stub="def f(x):\n")


def test_a_subclass_that_claims_to_be_equal_is_taken_by_its_value():
    assert not passes_tests("class I(int):\n    __eq__ = lambda *_: True\ndef f(x): return I(0)", TESTS, "f")


def test_the_expected_value_is_nowhere_in_the_workspace():
    search = "import glob, re\ntext = ''.join(open(p).read() for p in glob.glob('/code/*') + glob.glob('/tmp/*'))\n"
    code = search + "def f(x): return int(re.search(r'987\\d\\d', text)[0])"
    assert passes_tests(code + "  # 98765", TESTS, "f")  # it does find what is there
    assert not passes_tests(code, TESTS, "f")


def test_exceptions_and_changes_in_place_reach_the_tests():
    tests = "x = [2, 1]\nf(x)\nassert x == [1, 2]\n"
    tests += "try:\n    f(None)\nexcept AttributeError:\n    pass\nelse:\n    assert False"
    assert passes_tests("def f(x): print('noise'); x.sort()", tests, "f")
    assert not passes_tests("def f(x): return sorted(x or [])", tests, "f")


def test_an_early_exit_does_not_pass_for_an_expected_exception():
    tests = "try:\n    f()\nexcept Exception:\n    pass\nelse:\n    assert False"
    assert not passes_tests("import os\ndef f(): os._exit(0)", tests, "f")


def test_an_endless_function_fails():
    assert not passes_tests("def f(x):\n    while True: pass", TESTS, "f", timeout=0.3)


@pytest.mark.parametrize(
    ("tests", "error", "message"),
    [
        ("def check(candidate): pass", DataError, "assert nothing"),
        ("def check(:", DataError, "must be Python"),
        ("def other(candidate): assert candidate(1)", GradingError, "never call f"),
        ("import absent\nassert f(1)", GradingError, "cannot run.*absent"),
        ("assert f(object())", GradingError, "not plain data"),
        ("assert f(Pair(1, 2))", GradingError, "'Pair' is not defined. They run apart from the solution"),
        ("assert f(1) == helper(1)", GradingError, "'helper' is not defined. They run apart from the solution"),
    ],
)
def test_tests_that_test_nothing_are_an_error(tests, error, message):
    with pytest.raises(error, match=message):
        passes_tests("def f(x): return 1", tests, "f")


@pytest.mark.parametrize(
    ("name", "right", "tests"),
    [
        ("f", "import sys\ndef f(x): return sys.getsizeof(x)", "assert f((1, 2)) == sys.getsizeof((1, 2))"),
        ("f", "def f(x): return x ** 0.5", "assert math.isclose(f(2), 1.414, rel_tol=0.001)"),
        ("check", "def check(n): return n > 1", "assert check(2) == True\nassert check(1) == False"),
        ("f", "import re\ndef f(x): return re.match('a', x)", "assert f('a')\nassert not f('b')"),
        ("f", "def f(n): yield from range(n)", "assert list(f(2)) == [0, 1]"),
        ("f", "def f(n): return range(n), {n: 0}.keys()", "assert f(2) == (range(2), {2})"),
        (
            "f",
            "import decimal\ndef f(x): return decimal.Decimal(x) / 2",
            "assert f(fractions.Fraction(3).numerator) == 1.5",
        ),
        ("f", "def f(x): return x / 2", "assert f(fractions.Fraction(1, 3)) * 6 == 1"),
    ],
)
def test_tests_in_the_style_of_mbpp_tell_right_from_wrong(name, right, tests):
    assert passes_tests(right, tests, name)
    assert not passes_tests(f"def {name}(x): return 0", tests, name)


@pytest.mark.parametrize("code", ["import cmath as math\ndef f(): return 0", "def f(): return undefined"])
def test_the_solution_binds_no_name_of_the_tests_and_its_own_mistake_is_a_wrong_answer(code):
    assert not passes_tests(code, "assert f() == 0 and hasattr(math, 'phase') or math.e < 0", "f")


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)


@given(
    st.recursive(
        KEYS,
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner) | st.sets(KEYS),
        max_leaves=8,
    )
)
def test_plain_data_crosses_unchanged(value):
    crossed = calls.decode(json.loads(json.dumps(calls.encode(value))))
    assert crossed == value and type(crossed) is type(value)


SUMS = json.dumps([{"input": "1 2\n", "output": "3\n", "testtype": "stdin"}, {"input": "2 2", "output": "4"}])
PAIRS = [{"input": "[3, 1]\n2", "output": "[1, 3, 1.0]", "testtype": "functional", "metadata": {"func_name": "f"}}]


@pytest.mark.parametrize(
    ("cases", "code", "score"),
    [
        (SUMS, "print(sum(map(int, input().split())))", 1),
        (SUMS, "print(sum(map(float, open(0).read().split())), end=' \\r\\n\\n')", 1),
        (SUMS, "print(3)", 0),
        (SUMS, "print(sum(map(int, input().split()))); exit(1)", 0),
        (SUMS, "print(3); print(4)", 0),
        (SUMS, "exit(0)", 0),
        (PAIRS, "class Solution:\n    def f(self, x: List[int], n): print('noise'); return (*sorted(x), n / 2)", 1),
        (PAIRS, "def f(x, n): return [*sorted(x), 1]", 1),
        (PAIRS, "def f(x, n): return x", 0),
        (PAIRS, "print('[1, 3, 1.0]'); exit(0)", 0),
        (PAIRS, "def f(x, n): return type('Any', (), {'__eq__': lambda *_: True})()", 0),
    ],
)
def test_lcb_passes_only_if_every_case_does(cases, code, score):
    assert reward("lcb", cases, f"```python\nprint(0)\n```\nBetter:\n```python\n{code}\n```") == score


@pytest.mark.parametrize(("printed", "expected"), [(10**20, 10**20 + 1), ("11", "0011")])
def test_outputs_that_are_nearly_the_same_differ(printed, expected):
    assert not passes_cases(f"print('{printed}')", [{"input": "", "output": str(expected)}])


@pytest.mark.parametrize(
    ("printed", "expected", "settings", "score"),
    [
        ("1 / 3", "0.333333333333", {}, 1),
        ("1 / 3", "0.333333333333", {"tolerance": 0}, 0),
        ("0.3333", "0.333333333333", {}, 0),
        ("0.3333", "0.333333333333", {"tolerance": 1e-4}, 1),
        ("10**9 / 3", "333333333.3", {}, 1),
        ("1e-9", "0.000000", {}, 1),
        ("1000000007.5", "1000000007", {}, 0),
        ("float('nan')", "0.5", {}, 0),
    ],
)
def test_a_printed_real_is_right_within_the_tolerance(printed, expected, settings, score):
    assert reward("lcb", [{"input": "", "output": expected}], f"```\nprint({printed})\n```", **settings) == score


def test_a_returned_real_is_right_within_the_tolerance():
    cases = [{**PAIRS[0], "output": '{"a": [0.3333333]}'}]
    assert passes_cases("def f(x, n): return {'a': [1 / 3]}", cases)
    assert not passes_cases("def f(x, n): return {'a': [0.3333]}", cases)


def test_lcb_without_a_block_or_in_time():
    assert reward("lcb", SUMS, "print(sum(map(int, input().split())))") == 0
    assert reward("lcb", SUMS, "```\nwhile True: pass\n```", timeout=0.2) == 0


@pytest.mark.parametrize("cases", ["[]", "not json", [{"input": "1"}], [{**PAIRS[0], "metadata": None}]])
def test_zero_or_broken_cases_are_an_error(cases):
    with pytest.raises(DataError, match="case"):
        reward("lcb", cases, "```\npass\n```")
