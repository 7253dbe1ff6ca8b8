# MOVED
from isotrain.configs.schema import Goal as Goal
from isotrain.configs.schema import parse_goal as parse_goal
