"""Python runs this at its start, so the programs that a test starts are guarded too."""

import network_guard

network_guard.install()
