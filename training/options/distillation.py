# MOVED
from isotrain.training.options.objectives import distill as distill
