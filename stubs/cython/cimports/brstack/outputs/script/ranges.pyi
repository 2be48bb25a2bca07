from brstack.outputs.script.ranges import Ranges as Ranges
