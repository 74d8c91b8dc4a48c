import runpy

from helpers import ROOT


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run `python docs/write_api.py`."
