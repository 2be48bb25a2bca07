from brstack.engines.software.x86_64.addresses import AddressWriter as AddressWriter

RCX: int
RBP: int
RSI: int
RDI: int
R10: int
