"""What must be done before tdyn or any library is imported."""

import os

from tests.shape_checks import check_arrays_in

# The tests must not depend on the shell, and libraries read it as they are imported.
_SETTINGS_OF_LIBRARIES = ("WANDB_", "HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "TORCHELASTIC_")
_OTHER_SETTINGS = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")
# Where the hub's client keeps its files changes no result, and a user may have moved them off a small disk.
for _name in os.environ.keys() - {"HF_HOME"}:
    if _name.startswith(_SETTINGS_OF_LIBRARIES) or _name in _OTHER_SETTINGS:
        del os.environ[_name]


check_arrays_in("tdyn", "crosscoders")
