"""Writes the PyTorch tutorial's page as a notebook. Run it after changing the page."""

import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PAGE, NOTEBOOK = ROOT / "docs/pytorch_tutorial.md", ROOT / "examples/pytorch_tutorial.ipynb"


def notebook(page: str) -> dict[str, Any]:
    cells = []
    for index, part in enumerate(re.split(r"^(```\w+\n.*?)^```$", page, flags=re.DOTALL | re.MULTILINE)):
        if part.startswith("```"):
            language, code = part.removeprefix("```").split("\n", 1)
            text = "!" + code if language == "sh" else code
            cell = {"cell_type": "code", "execution_count": None, "outputs": []}
        else:
            text, cell = re.sub(r"\]\((\w+\.md)", r"](../docs/\1", part), {"cell_type": "markdown"}
        if text.strip():
            cells.append(cell | {"id": f"cell-{index}", "metadata": {}, "source": text.strip().splitlines(True)})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}


if __name__ == "__main__":
    NOTEBOOK.write_text(json.dumps(notebook(PAGE.read_text(encoding="utf-8")), indent=1) + "\n", encoding="utf-8")
