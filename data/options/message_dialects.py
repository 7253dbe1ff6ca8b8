# MOVED
from isotrain.data.options.dialects import read_parts as read_parts
from isotrain.data.options.dialects import to_calls as to_calls
