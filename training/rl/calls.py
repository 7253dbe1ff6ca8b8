# MOVED
from isotrain.training.rl.turns import CallSyntax as CallSyntax
