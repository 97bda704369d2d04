"""Which replica each sequence goes to. An engine without data parallelism is the only replica.

Any replica gives a sequence the same tokens, so the choice changes only the speed, and a sequence
can be moved at any time. Nothing here does I/O: `supervision/` runs the replicas' processes.

| File | Job |
|---|---|
| replica.py | What the front knows of one replica: its state, its sequences, and unsent commands |
| router.py | Weighs a cached prefix against a replica's load |
| prefixes.py | The front's estimate of what a replica's prefix cache holds |
"""
