from art_s2o.support import tables


def test_cells_stay_text():
    rows = [["name"], ["a|<b>\n_c_ \\input{x}"]]
    assert tables.render(rows, "markdown").splitlines()[2] == r"| a\|\<b\> \_c\_ \\input{x} |"
    assert r"\input" not in tables.render(rows, "latex")
