from contextlib import ExitStack

from benchmarks.gpu_suite.context import SuiteContext


def test_failed_step_is_recorded_and_does_not_stop_later_steps(tmp_path, capsys):
    context = SuiteContext(tmp_path, tmp_path, 1, 60, True, ExitStack())
    with context.isolate_failure("first"):
        raise RuntimeError("out of memory")
    with context.isolate_failure("second"):
        context.print_row("second result")
    assert context.failures == ["first"]
    assert "out of memory" in context.warnings[0]
    assert "second result" in capsys.readouterr().out
