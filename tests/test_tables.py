"""Tables that were typed, or saved with no header or with other quotes."""

from pathlib import Path

import pytest

from loratrain import InputError

from helpers import exchange, prepared, texts

BY_NUMBER = ["--data.columns.input", 2, "--data.columns.target", 1]


@pytest.fixture
def table(llama):
    def dataset(text, *flags, name="a.csv"):
        Path(name).write_text(text)
        return prepared("--model.name", llama, "--data.path", name, *flags)

    return dataset


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ";"), ("a.txt", "|"), ("a.csv", "; ")])
def test_with_no_header_every_row_is_read_and_columns_have_numbers(table, name, delimiter):
    pairs = [("Soon, I hope", "1"), ("a, b", "2"), ("1, 2", "answer"), ("Soon, I hope", "1")]
    text = "".join(f"{reply}{delimiter}{prompt}\n" for prompt, reply in pairs)
    assert texts(table(text, "--data.no-header", *BY_NUMBER, name=name)) == [exchange(*pair) for pair in pairs]
    assert texts(table(text, "data.header=false", "--data.template", "{1}", name=name))[2] == "<s>⟦answer</s>⟧"


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("yes\tthe cat\nno\ta dog\n", []),
        ("1\tthe cat\n0\ta dog\n", BY_NUMBER),
        ("yes\tthe cat\nno\ta dog\n", ["--data.skip-bad-rows"]),
        ("0\t0\tthe cat\n1\t0\ta dog\n", []),
    ],
)
def test_a_missing_header_is_met_with_the_flag(table, text, flags):
    with pytest.raises(InputError, match=r"add --data\.no-header"):
        table(text, *flags, name="a.tsv")


def test_single_quotes(table):
    text = "response;prompt\nyes;'red; small'\n'it''s \"so\"';'two\nlines'\n"
    assert texts(table(text, "--data.quote", "'")) == [
        exchange("red; small", "yes"),
        exchange("two\nlines", 'it\'s "so"'),
    ]
    for refused in (text, "'prompt','response'\n'a','b'\n"):
        with pytest.raises(InputError, match=r"add --data\.quote .'.\."):
            table(refused)
    with pytest.raises(InputError, match="takes one character"):
        table(text, "--data.quote", "single")
    in_doubt = table("prompt,response\na,'b'\n")
    assert texts(in_doubt) == [exchange("a", "'b'")]
    assert "--data.quote" in in_doubt.report[0]
    assert "--data.quote" not in table("prompt,response\nit's,\"say,'b',c\"\n").report[0]


@pytest.mark.parametrize(
    "text",
    [
        'instruction, input, output\nName it., cat, yes\nAdd.,"2, 3", 5\n',
        'instruction,input, output\nName it., cat, yes\nAdd., "2, 3", 5\n',
        'instruction, input, output\nName it.,cat,yes\nAdd.,"2, 3", 5\n',
        '"instruction", "input", "output"\n"Name it.", "cat", "yes"\n"Add.", "2, 3",5\n',
        "instruction | input | output\nName it.    | cat   | yes\nAdd.        | 2, 3  |5\n",
        '```csv\ninstruction,input,output\nName it.,cat,yes\nAdd.,"2, 3",5\n```\n',
    ],
)
def test_a_typed_table_reads_as_the_same_table_without_its_spaces(table, text):
    assert texts(table(text)) == [exchange("Name it.\n\ncat", "yes"), exchange("Add.\n\n2, 3", "5")]


def test_spaces_that_may_be_meant_are_kept(table):
    for text in ("prompt,response, notes\na,    return 1,x\n", "prompt,response, \na,    return 1,\n"):
        assert texts(table(text)) == [exchange("a", "    return 1")]
    assert texts(table('prompt, response\na, " b"\n')) == [exchange("a", " b")]
    dataset = table("prompt,response\nAnswer: , yes\n")
    assert texts(dataset) == [exchange("Answer: ", " yes")]
    assert "begin with a space" in dataset.report[0]


def test_a_repeated_header_and_a_total_are_pointed_out(table):
    report = table("text,label\na,1\ntext,label\nb,2\nTotal,3\n").report[0]
    assert "repeats its header in 1 row(s)" in report
    assert "ends in a row named Total" in report
