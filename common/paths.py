# MOVED
from isotrain.common.user_code import locate as locate
