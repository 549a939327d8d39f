"""The notebooks, run as a reader would run them. Cells are found by their ids."""

import ast
import json
import os
import re

import nbclient
import nbformat
import pytest
from helpers import ROOT

LEFT_BEHIND = "import os, psutil\n(os.path.exists(folder.name), len(psutil.Process().children(recursive=True)))"


class Notebook:
    """One that has run, followed by the probes as further cells."""

    def __init__(self, name, **probes):
        notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
        assert not any(cell.get("outputs") for cell in notebook.cells), "commit notebooks without outputs"
        for id, source in (probes | {"left-behind": LEFT_BEHIND}).items():
            notebook.cells.append(nbformat.v4.new_code_cell(source, id=id))
        nbclient.NotebookClient(notebook, timeout=120).execute(env=dict(os.environ))
        self._outputs = {cell.id: cell.get("outputs") for cell in notebook.cells}
        assert self.value("left-behind") == (False, 0)

    def shown(self, id, kind):
        return self._outputs[id][-1].data[kind]

    def value(self, id):
        return ast.literal_eval(self.shown(id, "text/plain"))

    def printed(self, id):
        return "".join(output.text for output in self._outputs[id] if output.get("name") == "stdout")

    def rows(self, id):
        """The rows of the cell's HTML tables, by their first column."""
        rows = [re.findall(r"<td.*?>(.*?)</td>", row, re.DOTALL) for row in self.shown(id, "text/html").split("<tr>")]
        return {row[0]: row[1:] for row in rows if row}


def test_a_refund_is_paid_only_once_approved(weights):
    notebook = Notebook("1-approvals")

    assert notebook.rows("small")["refund"][1:] == ["ok", "Refunded 20 dollars for order A17."]  # a blocking call
    assert "big-refund" in notebook.rows("question")["why"][0]
    assert notebook.value("paid-before") == ["A17 20"]
    assert notebook.rows("approved")["refund"][1:] == ["ok", "Refunded 450 dollars for order B42."]  # an await
    assert notebook.rows("rejected")["refund"][1] == "rejected"
    assert notebook.value("paid-after") == ["A17 20", "B42 450"]

    steps = ["task.accepted", "decision.requested", "decision.answered", "tool.finished", "task.ended"]
    assert [kind for _, kind, _ in notebook.rows("timeline").values() if kind in steps] == steps
    assert notebook.rows("verify")["result"][0].startswith("The journal verifies")


def test_the_plot_shows_a_reflex_taking_over_and_feedback_outranks_it(embedder):
    plotted = "print(json.dumps([[*axes.containers[0].datavalues], [*axes.lines[0].get_ydata()]]))"
    notebook = Notebook("2-learning", plotted=plotted)

    assert "50 completed" in notebook.shown("first-batch", "text/html")
    assert notebook.shown("plot", "image/png")
    shares, agreements = json.loads(notebook.printed("plotted"))
    assert shares[0] == 0
    assert max(shares[3:6]) > 80 and max(shares[-3:]) > 80  # audits are drawn by chance, and can dent any one day
    assert sum(agreements[-3:]) / 3 > 90

    messages, by_reflex, calls = map(int, re.findall(r"\d+", notebook.printed("counts")))
    assert (messages, calls) == (600, 600 - by_reflex)
    assert sum(shares) / 100 * 50 == pytest.approx(by_reflex)
    assert notebook.rows("learning")["answered by reflex"][0].startswith(f"{by_reflex} ")

    assert notebook.value("mistake") == "delivery"
    assert notebook.value("corrected") == ("repair", "reflex")


def test_work_waits_at_the_edge_until_the_hub_is_back(weights):
    notebook = Notebook("3-edge-and-hub")

    output, source = notebook.value("delegated")
    assert ("9" in output, source) == (True, "delegated")
    assert notebook.rows("link-up")["hub"][:4] == ["up ray", "expert", "", "0"]

    assert notebook.rows("waiting")["state"][0].startswith("waiting")
    assert notebook.rows("link-down")["hub"][:4] == ["down", "expert", "", "1"]

    assert notebook.rows("completed")["state"] == ["completed (done)"]
    assert "11" in notebook.rows("completed")["output"][0]
    assert notebook.value("accepted") == ["When does the Oslo shop open?", "When does the Bergen shop open?"]
    assert re.findall(r"(\w+) The journal verifies", notebook.printed("verify")) == ["edge", "hub"]
