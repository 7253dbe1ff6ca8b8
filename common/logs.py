# MOVED
from isotrain.common.errors import start_logging as start_logging
