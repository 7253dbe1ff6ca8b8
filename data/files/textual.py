# MOVED
from isotrain.data.files.container import HEAD_BYTES as HEAD_BYTES
