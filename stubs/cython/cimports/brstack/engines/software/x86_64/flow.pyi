from brstack.engines.software.x86_64.flow import FlowGraph as FlowGraph
