"""An export's test vectors, against an encoder that was written from the docs."""

import json
import math

import numpy as np
import pytest

from dlrm_pipeline import registry
from dlrm_pipeline.columns.column import Input, role_class
from tests.scoring.port import CellPort, Port


@pytest.fixture(scope="module")
def vectors(shop_export):
    return json.loads((shop_export.path / "test_vectors.json").read_text())


def with_nulls(numbers):
    return [None if math.isnan(number) else number for number in numbers]


def failed_cells(port, vectors):
    for vector in vectors["cells"]:
        port.composes = vector["composed_accents"]
        try:
            result = port.cell(vector["column"], vector["value"], vector.get("clock"))
            passed = vector.get("keys") == list(map(str, result)) or vector.get("numbers") == with_nulls(result)
        except (ValueError, OverflowError):
            passed = "error" in vector
        if not passed:
            yield vector
    yield from (one for one in vectors["hashed_ids"] if port.hashed_id(int(one["key"]), one["hash_size"]) != one["id"])


def failed_rows(port, vectors):
    yield from (one for one in vectors["ids"] if port.id(one["feature"], int(one["key"])) != one["id"])
    for vector in reversed(vectors["rows"]):
        dense, sparse = port.encode(vector["values"])
        if (with_nulls(dense), sparse) != (vector["dense"], vector["sparse"]):
            yield vector


def test_a_port_passes_the_cells_and_fails_them_with_any_rule_broken(vectors):
    port = CellPort()
    assert list(failed_cells(port, vectors)) == [] and len(port.rules_met) > 70
    assert [rule for rule in port.rules_met if not any(failed_cells(CellPort(rule), vectors))] == []


def test_a_port_passes_the_rows_and_fails_them_with_any_rule_of_the_model_broken(shop_export, vectors):
    port, cell_port = Port(shop_export.path), CellPort()
    assert list(failed_rows(port, vectors)) == list(failed_cells(cell_port, vectors)) == []
    rules = port.rules_met - cell_port.rules_met
    assert len(rules) == 9
    for rule in rules:
        port.broken = rule
        assert any(failed_rows(port, vectors)), rule


def test_the_rows_outputs_are_those_of_the_graph_and_of_the_run(shop_export, shop_run, vectors):
    rows = vectors["rows"]
    dense, sparse = (np.array([row[name] for row in rows], kind) for name, kind in (("dense", "f4"), ("sparse", "i8")))
    outputs = shop_export.session.run(list(rows[0]["outputs"]), {"dense": dense, "sparse": sparse})
    expected = [list(row["outputs"].values()) for row in rows]
    for found in (np.column_stack(outputs), shop_run.score_outcomes({"dense": dense, "sparse": sparse})):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_every_role_and_form_of_raw_rows_has_a_cell(vectors):
    columns = [vector["column"] for vector in vectors["cells"]]
    shown = {(column["role"], column.get("form", role_class(column["role"]).forms[0])) for column in columns}
    # Histories are read as lists, and clocks with their dates. Counters have no cells.
    # Other pipelines' ids and logarithms have no raw rows.
    roles = {role for role in registry.ROLES if issubclass(role_class(role), Input)} - {"history", "clock", "counter"}
    forms = {(role, form) for role in roles for form in role_class(role).forms[: 2 if role == "list" else None]}
    assert forms - shown == {("dense", "logged"), ("categorical", "ids")}
