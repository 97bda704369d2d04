from surefoot.frontend.supervision.crashes import CrashNote, CrashTracker


def test_a_request_that_gets_further_each_time_is_never_blamed():
    crashes = CrashTracker()
    for position in range(100, 1000, 100):
        note = CrashNote(0, attempted=[(1, position)], completed=[(1, position - 50)])
        assert crashes.record_crash({1: "long prompt"}, note) is None
    stuck = CrashNote(0, attempted=[(1, 900)], completed=[(1, 850)])
    verdicts = [crashes.record_crash({1: "long prompt"}, stuck) for _ in range(3)]
    assert verdicts == [None, None, "long prompt"]


def test_a_pass_that_may_still_be_in_flight_clears_no_suspect():
    crashes, verdicts = CrashTracker(), []
    for _ in range(4):
        note = CrashNote()
        note.record([(1, 30)])
        note.record([(1, 30)])  # The crash shows only when the first pass is collected.
        verdicts.append(crashes.record_crash({1: "poison"}, note))
    assert verdicts == [None, None, None, "poison"]
