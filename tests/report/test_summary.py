import pandas as pd

from jaxrob.report.summary import Summary


def test_users_text_stays_text_in_html():
    tag = "<script>"
    table = pd.DataFrame({tag: [tag]}, index=[tag])
    html = Summary(tag, {tag: tag}, {tag: table}, [tag])._repr_html_()
    assert tag not in html and html.count("&lt;script&gt;") == 8


def test_numbers_keep_their_digits_at_any_scale():
    table = pd.DataFrame({"estimate": [1.23456e-7, 25_123.4], "p": [1e-9, 0.04321]})
    assert str(Summary("Title", {"Rows": "2"}, {"Table": table})).split()[-6:] == [
        *("0", "1.2346e-07", "<0.0001"),
        *("1", "25123", "0.0432"),
    ]
