"""Runs each replica of the engine in a child process, and replaces that when it dies or hangs.

The parent process is "the front". It keeps every open sequence's tokens, parameters and seed, and
these decide the next token, so the child holds nothing that has to be saved. A recovery goes:

1. `EngineProcess` finds the child's socket closed, or the `Watchdog` finds that a busy child makes
   no progress. Either raises `EngineDied` in its `ReplicaThread`, which kills the child.
2. `Dispatcher.recover` queues every unfinished sequence again, with the tokens that it has so far.
   Its `CrashTracker` reads the child's `CrashNote` to learn which sequences were in the fatal step.
   Those that keep turning up there run alone, and one that also crashes the engine alone fails.
3. The sequences are submitted again: at once if another replica runs, and else after step 4. Their
   streams see only a pause.
4. `RestartPolicy` starts another child. If crashes keep coming, it waits and makes a smaller one.

| File | Job |
|---|---|
| supervised.py | `SupervisedEngine` and `OutputStream`: what the event loop calls |
| supervisor.py | The lock and the threads. It wakes whoever has work |
| replica_thread.py | The thread that talks to one child, and runs the steps above |
| process.py, child.py | The two ends of the connection: the front's handle, and the child's loop |
| launcher.py, remote.py | Chooses where a child runs; the handle on one that Ray has placed |
| protocol.py | The messages between them |
| share.py | Divides a machine among its replicas |
| stop_matcher.py | The thread that searches for stop patterns, which has no part in recovery |
| watchdog.py | Tells a hang from a long step |
| crashes.py | `CrashNote` and `CrashTracker` |
| restarts.py | `RestartPolicy` |
| inline.py | `LLM` with one replica: no child, and the same recovery from a lost rank |
"""
