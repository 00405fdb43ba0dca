"""A command replaces its own earlier output, and nothing else."""

import zipfile

import pytest

from maxtext import check, compare, plan
from maxtext.errors import InputError
from maxtext.inspection.report import CompileReport
from maxtext.storage.outputs import check_writable
from maxtext.tools.check import report
from maxtext.trainers.pre_train import train_compile
from tests.utils.test_helpers import TINY, arguments

JOB = [None, *arguments(**TINY, compile_topology="v5p-8")]


@pytest.mark.parametrize(
    ("main", "key", "name"),
    [
        (plan.main, "report_file", "config.json"),
        (check.main, "report_file", "config.json"),
        (train_compile.main, "report_file", "index.html"),
        (train_compile.main, "compiled_trainstep_file", "weights.zip"),
        (lambda argv: compare.main([None, "a", "b", argv[-1]]), "report_file", "index.html"),
    ],
)
def test_a_users_file_is_refused_before_any_work(main, key, name, tmp_path):
    (path := tmp_path / name).write_text(content := '{"target": "mine", "fits": true}')
    with pytest.raises(InputError, match=f"{key}=.*{name} exists"):
        main([*JOB, f"{key}={path}"])
    assert path.read_text() == content


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_each_report_can_be_replaced(name, tmp_path):
    (path := tmp_path / name).touch()
    (tmp_path / "m").write_text('{"step": 0, "learning/loss": 1}\n')
    writers = [
        lambda: plan.main([*JOB, f"report_file={path}"]),
        lambda: CompileReport("v5p-8", {"fsdp": 4}, 1, 1, "", 1, 1, 1, 1, 1, 1).write(path),
        lambda: report.CheckReport("cpu", 1, 1, "0", "").write(path),
    ]
    if path.suffix == ".html":
        writers.append(lambda: compare.main([None, tmp_path / "m", tmp_path / "m", f"report_file={path}"]))
    for write in writers * 2:
        before = path.read_bytes()
        write()
        assert path.read_bytes() != before


def test_only_our_own_zip_counts_as_a_compiled_step(tmp_path):
    for name in ("made_for.json", "weights"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(name, "{}")
    check_writable("compiled_trainstep_file", str(tmp_path / "made_for.json"))
    with pytest.raises(InputError, match="not a compiled step"):
        check_writable("compiled_trainstep_file", str(tmp_path / "weights"))
