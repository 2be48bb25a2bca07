from brstack.outputs.script.memory import Memory as Memory
