"""Ranks and replicas on Ray. It only places and starts them: they are commanded over plain TCP.

Ray itself lives in a child process, the driver, and so leaves the user's process as it is. Rank 0
takes a *lease* from it for its followers, and a front takes one for each replica. A lease is a
socket: when that closes, however it happens, the driver removes the actors and frees their room.

| File | Job |
|---|---|
| executor.py | Rank 0's side. A front's side is `frontend/supervision/remote.py` |
| client.py | Starts the driver, takes leases, and connects to actors |
| driver.py, lease.py, driver_messages.py | The driver's process, and its side of a lease |
| node.py | The private cluster, for when there is no other |
| placement.py | Starts the actors of a lease |
| groups.py, room.py | Reserve their resources, and work out where they fit |
| actor.py | What an actor runs: a follower, or a replica's engine |
"""
