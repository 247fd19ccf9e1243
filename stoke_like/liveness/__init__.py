"""Failure detection: noticing ranks that fail, stall or disagree, and saying which and where.

Each collective call of a rank goes through `lockstep`, which numbers it, checks that the other
ranks make the same one, and records it in the rank's `CallState` (`positions`). The `heartbeat`
thread publishes that state in torch's key-value store and keeps a copy of the other ranks' states,
which one rank at a time reads for all (`surveys`). From that copy, `failures` works out who is to
blame and words the message.

The message reaches the user in one of three ways. `lockstep` raises it, if the main thread is able
to raise. The `watchdog` thread prints it and ends the process, if the main thread is blocked in a
library. `failures.Reporter` prints it in place of the traceback of an uncaught exception that
another rank caused. The first reason that any rank gives why the run cannot go on is shared through
the store as the "verdict".
"""
