"""Starts hangscope's agent, then steps aside for any sitecustomize of the user's.

Only this folder is put on the job's PYTHONPATH, so the job sees none of hangscope's packages.
Every Python that the job starts runs this file, so it keeps to syntax that all of them accept.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
try:
    if sys.version_info >= (3, 9):  # noqa: UP036
        __import__("_hangscope_agent").install()
except Exception:  # the job must start whatever happens to the agent
    pass
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]

_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if "sitecustomize" not in str(_error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
