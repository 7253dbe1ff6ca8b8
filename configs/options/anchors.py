# MOVED
from isotrain.configs.recipes import count_uses as count_uses
