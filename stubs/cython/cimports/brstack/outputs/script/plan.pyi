class PlannedStack:
    text_at: int
    first: int
    count: int
    pid: int
    key: int
