"""The matrix's data, the drift check and the generated docs."""

from packaging.version import Version

from tools import cells, drift, environments, matrix, support_table

SOURCE = '''
class Trainer:
    def training_step(self, model: Module) -> Tensor:
        """Documented."""
        return model(1) / 2  # commented

    def unwatched(self):
        return 1
'''


def test_drift_ignores_text_and_notices_code():
    known = drift.hashes(SOURCE)
    restyled = SOURCE.replace("Documented", "Reworded").replace("commented", "x").replace(": Module", "")
    assert drift.changed(known, restyled.replace("model(1)", "model(\n1,\n)").replace("return 1", "return 2")) == []
    halved = SOURCE.replace("/ 2", "/ 4")
    assert drift.changed(known, halved) == ["training_step"]
    assert "+    return model(1) / 4" in drift.diff(["training_step"], SOURCE, halved)
    assert drift.changed(known, SOURCE.replace("unwatched", "_run_epoch")) == ["_run_epoch"]


def test_a_cell_can_not_pass_by_skipping():
    assert matrix.acceptable({"passed": 90, "skipped": 10, "failed": 0})
    assert not matrix.acceptable({"passed": 10, "skipped": 90, "failed": 0})
    assert not matrix.acceptable({"passed": 99, "skipped": 0, "failed": 1})


def test_each_lock_file_has_its_cell_s_pins():
    for name, cell in cells.CELLS.items():
        locked = {line.split()[0] for line in (environments.LOCKS / f"{name}.txt").read_text().splitlines()}
        wanted = cells.pins(cell, ["transformers", "accelerate", "peft", "trl"])
        assert {pin for pin in wanted if "==" in pin} <= locked


def test_every_cell_and_minor_release_has_passed():
    results = cells.read_table(cells.RESULTS)
    assert set(cells.CELLS) <= set(results)
    assert [name for name, result in results.items() if not matrix.acceptable(result)] == []
    minors = {Version(result["transformers"]).release[:2] for result in results.values()}
    assert minors == {Version(name.rstrip(".*")).release[:2] for name in cells.sweep_releases()}


def test_the_support_tables_are_current():
    assert support_table.PAGE.read_text() == support_table.render()
