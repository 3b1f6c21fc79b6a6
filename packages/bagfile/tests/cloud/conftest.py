import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent))  # So that tests can import `loopback`.
from store_fixtures import *  # noqa: F403
