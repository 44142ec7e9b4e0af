import pandas as pd
import pytest

from art_s2o.data.sources import Reading, Source

FRAME = pd.DataFrame(
    {
        "Größe, cm": [1.5, -2.25, 1e-7],
        "income": [52000, 1234, 7],
        "member": [True, False, True],
        "Label": ["été", "b", "été"],
    }
)


def read(path, **reading):
    source = Source(str(path), reading=Reading(**reading))
    samples = source.to_evaluate()
    return source.columns, source.classes, samples.x.tolist(), samples.y.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"index": True},
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"encoding": "cp1252", "sep": ";", "decimal": ","},
        {"encoding": "utf-16", "sep": "\t"},
        {"quoting": 1, "lineterminator": "\r"},
        {"lineterminator": ",,\n\n"},
        {"decimal": ","},
    ],
    ids=str,
)
def test_a_table_as_people_save_it(tmp_path, options):
    FRAME.to_csv(tmp_path / "t.csv", **{"index": False} | options)
    x = FRAME.iloc[:, :3].to_numpy("float32").tolist()
    assert read(tmp_path / "t.csv") == (list(FRAME)[:3], ["b", "été"], x, [1, 0, 1])


def test_a_test_file_goes_by_the_names_of_its_columns(tmp_path):
    (tmp_path / "train.csv").write_text("sep=,\na, b, id, kind\n1, 2, x, 10\n3, 4, y, 9\n")
    (tmp_path / "test.csv").write_text("kind;b;a\n10.0;6;5\n")
    assert read(tmp_path, label="kind", ignore=["id"]) == (["a", "b"], ["9", "10"], [[5, 6]], [1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("age,sex,y\n1,male,0\n", "'sex' .* holds text, such as 'male' in line 2"),
        ("age,b,y\n1,2,0\n,2,1\n", "'age' has a missing value in line 3"),
        ("age,b,y\n1,NaN,0\n", "'b' has a missing value"),
        ("age,b,y\n1,2\n", "'y' has a missing value"),
        ("age,y\ninf,0\n", "'age' .* holds text"),
        ('pay,y\n"1,234",0\n', "1,234 in the column 'pay' .* decimals or thousands"),
        ("a;b;y\n1,5;1.234;0\n", "decimals or thousands"),
        ("a,y\n1,234,0\n", "line 2 .* 3 cells"),
        ("a,a,y\n1,2,0\n", "two columns called 'a'"),
        ("a,b\n1,2\n", "--label"),
        ("a,y\n", "no table"),
        ('a,y\n"1,0\n', "cannot read line"),
    ],
)
def test_mistakes_are_named(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "t.csv")
