from benchmarks.tables import Target, format_targets


def test_target_table_marks_met_missed_and_unmeasured_figures():
    rate = Target("rate", "at least", 100, "{:.0f}/s")
    latency = Target("latency", "at most", 3, "{:.1f} ms")
    columns = {"a": {rate: 100, latency: 3.1}, "b": {rate: 99}, "c": {latency: 0}}
    assert format_targets([rate, latency], columns).splitlines()[2:] == [
        "| rate | at least 100/s | 100/s, met | 99/s, MISSED | not measured |",
        "| latency | at most 3.0 ms | 3.1 ms, MISSED | not measured | 0.0 ms, met |",
    ]
