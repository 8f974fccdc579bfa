"""GBNF: what a grammar matches, and what is refused."""

import itertools
import re

import pytest

from pydflash import _native
from tests.support.grammars import END, accepts


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= w "a" | "(" root ")"\nw ::= [a-z]+', ["bba", "((aa))"], ["a", "(ba"]),
        (r'root ::= "\x41\u00e9\U0001F642\t\"\\\[\]\-"', ['Aé🙂\t"\\[]-'], [""]),
        (r"root ::= [^a-c\]-] [-x] [中-🙂]", ["é-中", "\0x🙂", "dx\uffff"], ["a-中", "]-中", "--中", "d-🙃"]),
        (
            "root ::= .",
            ["\n", "\x7f", "\x80", "\ud7ff", "\U0010ffff"],
            [b"\xff", b"\xc0\x80", b"\xed\xa0\x80", ""],
        ),
        ('# first\r\nroot ::=\r\n  ( "a" # why\r\n | "b"\n ) |\n "c"\rx ::= "y"', ["a", "b", "c"], ["y"]),
        ('root ::= "ab"{ 1 , 2 }? "."', [".", "ab.", "abab."], ["abb.", "ababab."]),
        ('root ::= | "a"', ["", "a"], ["aa"]),
        ('root ::= (" "* "a"?)* "."', [".", " a  aa ."], ["b."]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ('root ::= "a\0b"', ["a\0b"], ["a"]),
        ("root ::= <[97,99-100]> !<[97-121]> [a-z]?", ["az", "d z"], ["bz", "aa", "d a"]),
    ],
)
def test_what_a_grammar_matches(gbnf, good, bad):
    assert [text for text in good + bad if accepts(gbnf, text)] == good


@pytest.mark.parametrize(("low", "high"), [(0, 0), (0, 1), (3, 3), (2, 33), (7, 70), (65, None), (0, 2001)])
def test_a_repetition_counts_exactly(low, high):
    matcher, counts = _native.ByteMatcher(f'root ::= "a"{{{low},{"" if high is None else high}}}'), []
    for count in range(2100):
        counts += [count] * matcher.allows(END)
        matcher.accept(ord("a"))
    assert counts == list(range(low, 2100 if high is None else high + 1))


def test_a_recursive_grammar_against_its_definition():
    gbnf = 'root ::= "" | "a" | "b" | "a" root "a" | "b" root "b"'
    for length in range(8):
        for text in map("".join, itertools.product("ab", repeat=length)):
            assert accepts(gbnf, text) == (text == text[::-1])


def chain(length, body):
    return "".join(f"r{i} ::= {body.replace('N', f'r{i + 1}')}\n" for i in range(length)) + "root ::= r0\n"


@pytest.mark.parametrize(
    ("gbnf", "text"),
    [
        (chain(90_000, "N") + 'r90000 ::= "a"', "a"),
        (chain(60, 'N "x" | N "y"') + 'r60 ::= "a"', "a" + "xy" * 30),
        (chain(60, "N N") + 'r60 ::= ""', ""),
        ('root ::= ("' + "x" * 100_000 + '"){0,2000000000}', ""),
        ('root ::= "(" root ")" "+" | "(" root ")" "*" | "1"', "(" * 3000 + "1" + ")+" * 3000),
        ('root ::= ([a-z]+ " "?)*', "ab " * 20_000),
        ('root ::= "[" (root | [a-z]{0,1000000}) "]"', "[" * 50 + "x" * 200_000 + "]" * 50),
    ],
    ids=["chain", "two ways", "doubling", "huge count", "deep", "ambiguous", "outgrows its cache"],
)
def test_a_grammar_that_a_plain_stack_cannot_follow(gbnf, text):
    assert accepts(gbnf, text)
    assert not accepts(gbnf, text + "!")


def test_a_grammar_whose_work_keeps_growing_fails():
    with pytest.raises(ValueError, match="too costly"):
        accepts('root ::= "a" root root root | ""', "a" * 5000)


@pytest.mark.parametrize(
    ("gbnf", "named"),
    [
        ('root ::= "a"{5,2}', "maximum of at least the minimum in line 1"),
        ('root ::= sum\nsum ::= gap sum "-" "1" | "1"\ngap ::= "\\t"?', "left recursion in the rule sum"),
        ('root ::= a\na ::= b "x"\nb ::= (a | "y")', "left recursion in the rule a"),
        ("root ::= other", "no rule called other"),
        ("# nothing", "no rule called root"),
        ('root ::= "a"\n\n  | "b"', "a rule's name in line 3"),
        ('root ::= "a', "closing quote"),
        (r'root ::= "\q"', "known escape"),
        ("root ::= *", "something to repeat"),
        ('root ::= "a"{99999999999999999999}', "number below"),
        ("root ::= " + "(" * 257, "nests deeper than 256"),
        ('root ::= "a"' + " " * 2**21, "longer than 2097152"),
        ("root ::= " + ".{0,2000000000} " * 20_000, "more than 2097152 symbols"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grammar_is_refused_by_name(gbnf, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        _native.ByteMatcher(gbnf)
