import cython

UNKNOWN: int
IGNORED: int
TNT: int
TIP: int
TIP_PGE: int
TIP_PGD: int
FUP: int
CLAIMS_FUP: int
MODE_EXEC: int
MODE_TSX: int
PIP: int
PSB: int
PSBEND: int
OVF: int
STOP: int
TSC: int
TMA: int
CBR: int
MTC_OR_CYC: int
BBP: int
BEP: int

class Packet:
    kind: int
    size: int
    payload: int

def parse(data: cython.p_const_uchar, item_size: int) -> Packet: ...
def ip_size(first_byte: int) -> int: ...
def expand_ip(first_byte: int, payload: int, last_ip: int) -> int: ...
