from oneflow_face.cli.output import table


def test_a_table_is_aligned_and_its_text_stays_text():
    rows = [("[red]:smile:", "1"), ("松田", "1,000"), ("alone",)]
    assert table(rows, right=[1], indent=2).splitlines() == [
        "  [red]:smile:      1",
        "  松田          1,000",
        "  alone",
    ]
