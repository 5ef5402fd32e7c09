"""A site trains by its own copy of the plan. The one in this folder is the server's."""

import gc
from pathlib import Path

# Flower imports this anew for every message. A quarter of that time would go into searching torch for garbage.
gc.disable()
try:
    from fedpac.flower import client_app, server_app
finally:
    gc.freeze()
    gc.enable()

client = client_app()
server = server_app(Path(__file__).with_name("plan.json"))
