class TreeNode:
    weight: int
    samples: int
    parent: int
    label: int
    depth: int
    next: int

class FrameTotal:
    own: int
    samples: int
    inclusive: int
    open: int
