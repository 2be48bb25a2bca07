from brstack.formats.intel_pt.timer import Timer as Timer
